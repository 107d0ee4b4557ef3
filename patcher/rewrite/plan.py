"""Works out the whole patch in memory, and which features this vLLM has no place for."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from patcher.rewrite.edits import CORE, RETIRED_FILES, Rule
from patcher.rewrite.errors import Misfit, UnsupportedSource
from patcher.rewrite.payload import policy_files
from patcher.rewrite.releases import is_tested, reaches, release_number
from patcher.rewrite.rules import RULES_BY_FILE

# Content by path inside the package; None for a file that does not exist.
Files = dict[str, bytes | None]
Rewritten = tuple[bytes | None, dict[str, list[int]]]


@dataclass(frozen=True)
class Plan:
    # In an order that is safe to write in: no file comes before one it depends on.
    files: Files
    edits_made: dict[str, list[int]]
    # The reason, by feature.
    left_out: dict[str, str]


def plan_patch(stock: Files, version: str) -> Plan:
    @functools.cache
    def rewrite(name: str, rules: tuple[Rule, ...]) -> Rewritten:
        return _rewrite(stock[name], rules, version)

    left_out: dict[str, str] = {}
    while True:
        try:
            return _plan_without(left_out, stock, rewrite)
        except Misfit as misfit:
            if misfit.rule.feature == CORE or is_tested(version):
                raise UnsupportedSource(f"{misfit}. Nothing was written.") from None
            left_out[misfit.rule.feature] = str(misfit)


def _plan_without(
    left_out: dict[str, str], stock: Files, rewrite: Callable[[str, tuple[Rule, ...]], Rewritten]
) -> Plan:
    files: Files = dict(policy_files(left_out))
    edits_made: dict[str, list[int]] = {}
    for name, rules in RULES_BY_FILE.items():
        files[name], made = rewrite(name, tuple(r for r in rules if r.feature not in left_out))
        edits_made |= made
    # What only an older version of this tool touched goes back to stock.
    files |= {name: stock[name] for name in stock if name not in files}
    return Plan(files, edits_made, left_out)


def _rewrite(source: bytes | None, rules: Sequence[Rule], version: str) -> Rewritten:
    from patcher.rewrite.source import rewrite_source  # libcst takes longer than a whole --check

    nothing: dict[str, list[int]] = {rule.name: [] for rule in rules}
    due = [rule for rule in rules if not reaches(version, rule.fixed_in)]
    if not due:
        return source, nothing
    if source is None:
        if due[0].file in RETIRED_FILES and release_number(version) is None:
            return None, nothing
        raise Misfit(due[0], "the file is missing")
    patched, made = rewrite_source(source, due)
    return patched, nothing | made
