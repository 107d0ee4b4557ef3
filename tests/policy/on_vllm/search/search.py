"""Runs a property over many seeds, and keeps count of what the referee judged and excused."""

import random
from collections import Counter
from dataclasses import replace

import yaml

from .scenarios import as_written

# Fewer excuses than this say nothing about their share.
FEW = 4


def excuse(cap):
    """Marks evidence that may excuse a broken rule, in at most that share of its judgements."""

    def mark(evidence):
        evidence.cap = cap
        return evidence

    return mark


class Tally:
    def __init__(self, only=""):
        """`only` narrows the complaints to those that start with it."""
        self.only = only
        self.judged, self.excused = Counter(), Counter()

    def require(self, holds, complaint, *excuses):
        """An excuse is asked, and counted, only if the rule is broken."""
        self.judged[complaint] += 1
        if holds:
            return
        for evidence in excuses:
            if evidence():
                self.excused[complaint, evidence.__name__, evidence.cap] += 1
                return
        if complaint.startswith(self.only):
            raise AssertionError(complaint)

    def check_caps(self):
        for (complaint, name, cap), count in self.excused.items():
            judged = self.judged[complaint]
            failure = f"cap: {name} excused '{complaint}' {count} times in {judged}"
            assert count <= max(FEW, cap * judged) or not failure.startswith(self.only), failure

    def __str__(self):
        lines = []
        for complaint, judged in sorted(self.judged.items()):
            lines.append(f"{judged:7} {complaint}")
            for (rule, name, cap), count in self.excused.items():
                if rule == complaint:
                    lines.append(f"{count:15} ({count / judged:.2%}, cap {cap:.1%}) {name}")
        return "\n".join(lines)


def search(holds, draw, seeds, only="", shrink=True):
    """`holds(scenario, tally)` raises if it does not. A failure's note is a scenario to paste."""
    tally = Tally(only)
    for seed in seeds:
        scenario = draw(random.Random(seed))
        try:
            holds(scenario, tally)
        except Exception as error:
            if shrink:
                scenario = _fewest_arrivals(holds, scenario, only, _summary(error))
            written = yaml.safe_dump(as_written(scenario), default_flow_style=None, sort_keys=False)
            error.add_note(f"{draw.__name__}, seed {seed}. For regressions.yaml:\n{written}")
            raise
    print(tally)
    tally.check_caps()
    return tally


def _summary(error):
    return type(error), str(error).partition("\n")[0]


def _fewest_arrivals(holds, scenario, only, failure):
    for index in reversed(range(len(scenario.arrivals))):
        arrivals = scenario.arrivals
        smaller = replace(scenario, arrivals=arrivals[:index] + arrivals[index + 1 :])
        try:
            holds(smaller, Tally(only))
        except Exception as error:
            if _summary(error) == failure:
                scenario = smaller
    return scenario
