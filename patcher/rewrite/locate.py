"""Finds where a rule's edits go in a stock module, or says why they have no place."""

import functools
from collections.abc import Iterator
from typing import Any

import libcst as cst
import libcst.matchers as m

from patcher.rewrite.edits import Action, Contains, Edit, Rule
from patcher.rewrite.errors import Misfit
from patcher.rewrite.patterns import DOCSTRING, search_matcher, statement_matcher

# A block, and the position of a statement in it.
Site = tuple[Any, int]

_PREAMBLE = DOCSTRING | m.SimpleStatementLine([m.Import() | m.ImportFrom()])


class _Mismatch(Exception):
    pass


class _Absent(_Mismatch):
    pass


def locate(module: cst.Module, rule: Rule) -> dict[int, Site]:
    """The site of each edit that this source needs, by the edit's index in the rule."""
    if any(_holds(module, probe) for probe in rule.upstream):
        return {}
    try:
        for need in rule.needs:
            if not _contains(_body(module, need.scope), need.pattern):
                raise _Mismatch(f"`{_one_line(need.pattern)}` is missing from {need.scope}")
        sites = {index: _site_if_due(module, edit) for index, edit in enumerate(rule.edits)}
    except _Mismatch as mismatch:
        raise Misfit(rule, str(mismatch)) from None
    return {index: site for index, site in sites.items() if site}


def _site_if_due(module: cst.Module, edit: Edit) -> Site | None:
    if edit.when and not _holds(module, edit.when):
        return None
    if edit.unless and _holds(module, edit.unless):
        return None
    try:
        return _site(module, edit)
    except _Absent:
        if edit.where_present:
            return None
        raise


def _site(module: cst.Module, edit: Edit) -> Site:
    match edit.action:
        case Action.IMPORT:
            rest = (i for i, line in enumerate(module.body) if not m.matches(line, _PREAMBLE))
            if (index := next(rest, None)) is None:
                raise _Mismatch("the module holds nothing but imports")
            return module, index
        case Action.WRAP:
            block, index = _definition(module, edit.scope)
            if not m.matches(block.body[index], m.FunctionDef(asynchronous=None)):
                raise _Mismatch(f"{edit.scope} is not a plain function")
            return block, index
        case Action.APPEND:
            body = _body(module, edit.scope)
            if m.matches(body.body[-1], m.SimpleStatementLine([m.Return()])):
                raise _Mismatch(f"{edit.scope} returns before its end")
            return body, len(body.body) - 1
    block, index = _anchor(module, edit)
    statement = block.body[index]
    if edit.action in (Action.AFTER_FIRST_ASSIGNMENT, Action.AFTER_LAST_ASSIGNMENT):
        return _assignment(statement.body, edit)
    if edit.action is Action.REMOVE_ARGUMENT:
        arguments = statement.body[0].value.args
        if not any(m.matches(item, m.Arg(keyword=m.Name(edit.name))) for item in arguments):
            raise _Absent(f"`{_one_line(edit.anchor)}` has no argument {edit.name}")
    return block, index


def _anchor(module: cst.Module, edit: Edit) -> Site:
    matcher = statement_matcher(edit.anchor)
    sites = _statements(_body(module, edit.scope))
    found = [(block, i) for block, i in sites if m.matches(block.body[i], matcher)]
    if len(found) != 1:
        raise (_Mismatch if found else _Absent)(
            f"anchor `{_one_line(edit.anchor)}` matches {len(found)} times "
            f"in {edit.scope}, not once"
        )
    return found[0]


def _assignment(loop: Any, edit: Edit) -> Site:
    found = [index for index, line in enumerate(loop.body) if _assigns(line, edit.name)]
    if not found:
        raise _Mismatch(f"`{_one_line(edit.anchor)}` never assigns {edit.name}")
    index = found[0 if edit.action is Action.AFTER_FIRST_ASSIGNMENT else -1]
    if not any(_contains(line, edit.ahead_of) for line in loop.body[index + 1 :]):
        raise _Mismatch(f"`{edit.ahead_of}` does not follow the assignment to {edit.name}")
    return loop, index


def _assigns(statement: Any, name: str) -> bool:
    """Whether the statement, or one nested in it, gives the variable a value."""
    if isinstance(statement, cst.FunctionDef | cst.ClassDef):
        return False
    if not isinstance(statement, cst.SimpleStatementLine):
        lines = (line for block in _inner_blocks(statement) for line in block.body)
        return any(_assigns(line, name) for line in lines)
    targets: list[Any] = []
    for small in statement.body:
        if isinstance(small, cst.Assign):
            targets += [target.target for target in small.targets]
        elif isinstance(small, cst.AugAssign | cst.AnnAssign):
            targets.append(small.target)
    unpacks = m.Tuple([m.ZeroOrMore(), m.Element(m.Name(name)), m.ZeroOrMore()])
    return any(m.matches(target, m.Name(name) | unpacks) for target in targets)


def _holds(module: cst.Module, probe: Contains) -> bool:
    try:
        return _contains(_body(module, probe.scope), probe.pattern)
    except _Mismatch:
        return False


def _contains(root: cst.CSTNode, pattern: str) -> bool:
    matcher = search_matcher(pattern)
    candidates = _nodes_by_type(root).get(type(matcher).__name__, [])
    return any(m.matches(node, matcher) for node in candidates)


@functools.lru_cache(maxsize=64)
def _nodes_by_type(root: cst.CSTNode) -> dict[str, list[cst.CSTNode]]:
    """Walking is what costs in libcst, so each scope is walked once."""
    nodes: dict[str, list[cst.CSTNode]] = {}

    class Collector(cst.CSTVisitor):
        def on_visit(self, node: cst.CSTNode) -> bool:
            nodes.setdefault(type(node).__name__, []).append(node)
            return True

    root.visit(Collector())
    return nodes


def _body(module: cst.Module, scope: str) -> Any:
    block, index = _definition(module, scope)
    body = block.body[index].body
    if not isinstance(body, cst.IndentedBlock):
        raise _Mismatch(f"{scope} has no indented body")
    return body


def _definition(module: cst.Module, scope: str) -> Site:
    outer, _, name = scope.rpartition(".")
    block = _body(module, outer) if outer else module
    found = [
        index
        for index, line in enumerate(block.body)
        if isinstance(line, cst.ClassDef | cst.FunctionDef) and line.name.value == name
    ]
    if len(found) != 1:
        raise (_Mismatch if found else _Absent)(f"{scope} is defined {len(found)} times, not once")
    return block, found[0]


def _statements(block: Any) -> Iterator[Site]:
    """The statements of a block at any depth, but not those of nested definitions."""
    for index, statement in enumerate(block.body):
        yield block, index
        if not isinstance(statement, cst.FunctionDef | cst.ClassDef):
            for inner in _inner_blocks(statement):
                yield from _statements(inner)


def _inner_blocks(clause: Any) -> Iterator[cst.IndentedBlock]:
    if isinstance(getattr(clause, "body", None), cst.IndentedBlock):
        yield clause.body
    branches = (getattr(clause, name, None) for name in ("orelse", "finalbody"))
    for branch in (*getattr(clause, "handlers", ()), *filter(None, branches)):
        yield from _inner_blocks(branch)


def _one_line(pattern: str) -> str:
    return " ".join(pattern.split())
