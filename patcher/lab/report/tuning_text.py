"""A tuning's verdict and tables."""

from collections.abc import Iterator, Mapping

from patcher.lab.report.comparison import comparison_rows, legend
from patcher.lab.report.plan_text import format_setting
from patcher.lab.report.text import (
    MISSING,
    format_number,
    format_rate,
    format_share,
    format_table,
    paragraph,
)
from patcher.lab.results.frontier import frontier
from patcher.lab.results.tuning import CURRENT, DEFAULTS, Contender, Tuning, best_of
from patcher.serve.knobs.table import KNOBS, NEED_ADAPTIVE
from patcher.serve.knobs.vllm_flags import NO_SWITCH, as_words

_FRONTIER_ROWS = 10
# How much worse than stock's defaults a figure may be before it is pointed out.
_NOTABLE_TOTAL_TIME, _NOTABLE_TTFT = 1.05, 1.5
_NOTABLE_GAIN = 1.05
_KEEPS_UP = 0.8  # Of the arrival rate. The last answers always end after the last arrival.
_SHORT_NAMES = {
    "max_num_batched_tokens": "budget",
    "max_num_seqs": "sequences",
    "max_num_partial_prefills": "partial prefills",
    "max_long_partial_prefills": "long prefills",
    "long_prefill_token_threshold": "threshold",
    "target_itl_ms": "ITL target",
    "kv_offload_gib": "host GiB",
    "max_cold_wait_s": "cold wait",
    "long_prefill_token_threshold_adaptive": "adaptive threshold",
    "cache_aware_admission_window": "cache-aware window",
    "enable_prefill_hold": "prefill hold",
}


def format_tuning(tuning: Tuning) -> str:
    summaries = {name: each.summary for name, each in tuning.contenders.items()}
    header, *settings = contender_rows(tuning)
    figures = comparison_rows(summaries)[1:]
    return "\n\n".join(
        [
            format_table(header, [*settings, [""] * len(header), *figures]),
            "\n".join(legend(summaries)),
            _format_frontier(tuning),
            *map(paragraph, verdict_lines(tuning)),
        ]
    )


def contender_rows(tuning: Tuning) -> list[list[str]]:
    shown = tuning.contenders.values()
    rows = [
        [_objective(tuning), *(_value(tuning, c.value) for c in shown)],
        ["  if steps take 20% longer", *(_value(tuning, c.value_if_slower) for c in shown)],
        ["  if steps take 20% less", *(_value(tuning, c.value_if_faster) for c in shown)],
        ["Policy", *(c.policy for c in shown)],
        *(
            [knob.variable, *(str(c.knobs.get(knob.name, MISSING)) for c in shown)]
            for knob in KNOBS
        ),
        *(
            [*as_words({name: True}), *(str(c.vllm_flags.get(name, MISSING)) for c in shown)]
            for name in NO_SWITCH
        ),
    ]
    return [["", *tuning.contenders], *(row for row in rows if set(row[1:]) != {MISSING})]


def verdict_lines(tuning: Tuning) -> Iterator[str]:
    winner, stock = tuning.winner, tuning.contenders.get(best_of("stock"))
    if tuning.interrupted:
        untested = ", not tested against cost-model error" if winner.value_if_slower is None else ""
        yield f"Interrupted: this is the best of {tuning.simulations:,} simulations{untested}."
    if not tuning.has_winner:
        yield (
            "There is no winner: every setting tried scores 0. "
            "The first column came nearest. Loosen the targets, or add capacity."
        )
    elif stock and stock.vllm_flags and _is_left_out(stock, winner):
        yield (
            f"Stock reaches {_value(tuning, stock.value)} with flags that a profile cannot hold: "
            "save to .env or for Kubernetes to get that. The first column is the best profile."
        )
    elif winner.policy == "stock":
        yield (
            "Stock vLLM wins, as it is the simplest and no policy did clearly better on this: "
            f"{_objective(tuning)}. The other rows did not count."
        )
    elif stock:
        yield (
            f"The {winner.policy} policy wins. {_objective(tuning)}: {_value(tuning, winner.value)}"
            f", against {_value(tuning, stock.value)} for the best stock setting."
        )
    if tuning.current_is_as_good and tuning.has_winner:
        yield "The current setting is as good; there is no need to change it or save the winner."
    current = tuning.contenders[CURRENT].knobs if CURRENT in tuning.contenders else {}
    if lost := [
        k.variable for k in NEED_ADAPTIVE if k.name in current.keys() - winner.knobs.keys()
    ]:
        yield f"Warning: the winner drops {', '.join(lost)}, which the current setting has."
    if tuning.current_refused:
        yield f"The current setting does not run: {tuning.current_refused}"
    if fragile := tuning.fragile:
        setting = format_setting(fragile.knobs, fragile.vllm_flags)
        yield (
            f"{setting} reaches {_value(tuning, fragile.value)}, "
            "but was not chosen: it falls behind if real steps are 20% slower or faster."
        )
    name, steadiest = max(tuning.contenders.items(), key=lambda each: each[1].value_if_slower or 0)
    if (steadiest.value_if_slower or 0) > _NOTABLE_GAIN * (winner.value_if_slower or 0):
        yield (
            f"The {name} column is safer if the real machine is slower: "
            f"{_value(tuning, steadiest.value_if_slower)} if steps take 20% longer, "
            f"against {_value(tuning, winner.value_if_slower)}."
        )
    yield from _shortfall_lines(tuning)
    yield from _price_lines(tuning)
    for cause, count in winner.summary["errors"].items():
        yield f"{count:,} failed: {cause}."
    for cause, count in tuning.refusals.items():
        yield f"Settings that could not run ({count:,}): {cause}"


def _is_left_out(stock: Contender, winner: Contender) -> bool:
    return stock.value > winner.value or (stock.value == winner.value and winner.policy != "stock")


def _shortfall_lines(tuning: Tuning) -> Iterator[str]:
    share = format_share(tuning.share)
    if tuning.objective == "rate" and not tuning.winner.value:
        yield f"No rate tried is low enough to hold {share} inside the targets. Loosen them."
    if tuning.unsaturated:
        yield "The targets held at the highest rate tried. To find the limit, use a longer trace."
    if (completed := tuning.completed_per_s) and completed < _KEEPS_UP * tuning.winner.value:
        yield (
            f"That rate is a burst, not a capacity: only {_value(tuning, completed)} requests a "
            "second complete, and the trace ends while the queue still grows. Use a longer trace."
        )
    if not tuning.meets_targets:
        reached = format_share(tuning.winner.summary["inside_targets"])
        remedy = (
            f". It would meet limits {tuning.stretch:.2f} times as high" if tuning.stretch else ""
        )
        yield (
            f"The targets are not met at the trace's own rate. The tuned setting holds {reached} "
            f"of requests inside them, not {share}{remedy}."
        )


def _price_lines(tuning: Tuning) -> Iterator[str]:
    """An objective is blind to how far a request misses, so say when the winner uses that."""
    if DEFAULTS not in tuning.contenders:
        return
    tuned, stock = tuning.winner.summary, tuning.contenders[DEFAULTS].summary
    prices = []
    if tuned["total_time_s"] > _NOTABLE_TOTAL_TIME * stock["total_time_s"]:
        prices.append(f"the trace takes {tuned['total_time_s'] / stock['total_time_s']:.2f}")
    own, usual = tuned["all"]["ttft_ms"], stock["all"]["ttft_ms"]
    if own and usual and own["max"] > _NOTABLE_TTFT * usual["max"]:
        prices.append(f"the worst TTFT is {own['max'] / usual['max']:.2f}")
    if prices:
        listed = " and ".join(f"{price} times as long" for price in prices)
        yield f"The price: {listed} as with stock's defaults."


def _format_frontier(tuning: Tuning) -> str:
    points = frontier(tuning.tried)
    if not points:
        return "TTFT cannot be traded against ITL here, as no answer is longer than one token."
    last, steps = len(points) - 1, _FRONTIER_ROWS - 1
    spread = [points[i] for i in sorted({round(last * n / steps) for n in range(steps + 1)})]
    rows = [
        [p.policy, _short_knobs(p.knobs), format_number(p.ttft_ms), format_number(p.itl_ms)]
        for p in spread
    ]
    table = format_table(["Policy", "Setting", "TTFT mean, ms", "ITL p99, ms"], rows, left=2)
    return f"To favour TTFT or ITL instead, these are the best trade-offs tried:\n\n{table}"


def _short_knobs(knobs: Mapping[str, object]) -> str:
    named = (f"{short} {knobs[name]}" for name, short in _SHORT_NAMES.items() if name in knobs)
    return ", ".join(each.removesuffix(" True") for each in named) or "defaults"


def _objective(tuning: Tuning) -> str:
    rate = f"Requests/s that hold {format_share(tuning.share)}"
    names = {"share": "Share inside targets", "score": "Graded score", "goodput": "Good requests/s"}
    return names.get(tuning.objective, rate)


def _value(tuning: Tuning, value: float | None) -> str:
    if value is None:
        return MISSING
    if tuning.objective in ("rate", "goodput"):
        return format_rate(value)
    return format_share(value) if tuning.objective == "share" else f"{value:.3f}"
