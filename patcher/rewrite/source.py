"""Applies rules to the source of one file, in memory."""

import functools
from collections.abc import Sequence
from textwrap import dedent
from typing import Any

import libcst as cst
import libcst.matchers as m

from patcher.rewrite.edits import Action, Edit, Rule
from patcher.rewrite.errors import Misfit
from patcher.rewrite.locate import Site, locate
from patcher.rewrite.patterns import DOCSTRING
from patcher.rewrite.record import MARK

_FOOTER = f"# {MARK}. Undo with `vllm-prefill patch --revert`."
Placed = list[tuple[Site, Edit]]


def rewrite_source(source: bytes, rules: Sequence[Rule]) -> tuple[bytes, dict[str, list[int]]]:
    """The new source, and for each rule which of its edits were made."""
    try:
        stock = _module(source)
    except (cst.ParserSyntaxError, SyntaxError, UnicodeDecodeError) as error:
        raise Misfit(rules[0], f"it is not valid Python ({_first_line(error)})") from error

    # Every anchor is found in the stock tree, so no rule can disturb another.
    sites = {rule: locate(stock, rule) for rule in rules}
    made = {rule.name: list(sites[rule]) for rule in rules}
    if not any(made.values()):
        return source, made

    def apply(chosen: Sequence[Rule]) -> bytes:
        placed = [(site, rule.edits[i]) for rule in chosen for i, site in sites[rule].items()]
        result = _edited(stock, placed)
        try:
            compile(result, chosen[-1].file, "exec", dont_inherit=True)
        except SyntaxError as error:
            if chosen[:-1]:
                apply(chosen[:-1])  # blames an earlier rule, if the fault is already there
            raise Misfit(chosen[-1], f"it would not compile once patched ({error.msg})") from error
        return result

    return apply(rules), made


# A file is rewritten again when one of its features is left out.
@functools.lru_cache(maxsize=1)
def _module(source: bytes) -> cst.Module:
    return cst.parse_module(source)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _edited(stock: cst.Module, placed: Placed) -> bytes:
    patched = stock.visit(_Editor(placed))
    footer = [*patched.footer, cst.EmptyLine(), cst.EmptyLine(comment=cst.Comment(_FOOTER))]
    return patched.with_changes(footer=footer, has_trailing_newline=True).bytes


class _Editor(cst.CSTTransformer):
    def __init__(self, placed: Placed) -> None:
        self._edits: dict[cst.CSTNode, list[tuple[int, Edit]]] = {}
        # Two rules may ask for the same import.
        for (block, index), edit in dict.fromkeys(placed):
            self._edits.setdefault(block, []).append((index, edit))
        self._scopes = {
            name
            for _, edit in placed
            for name in edit.scope.split(".")[: -1 if edit.action is Action.WRAP else None]
        }

    def on_visit(self, node: cst.CSTNode) -> bool:
        if isinstance(node, cst.FunctionDef | cst.ClassDef):
            return node.name.value in self._scopes
        return not isinstance(node, cst.SimpleStatementLine | cst.BaseExpression)

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if original_node not in self._edits:
            return updated_node
        # Each statement becomes a group: what goes before it, itself, what goes after.
        groups: list[list[list[Any]]] = [[[], [line], []] for line in updated_node.body]
        for index, edit in self._edits[original_node]:
            before, itself, after = groups[index]
            match edit.action:
                case Action.IMPORT | Action.INSERT_BEFORE:
                    before += _parse(edit.code)
                case (
                    Action.INSERT_AFTER
                    | Action.AFTER_FIRST_ASSIGNMENT
                    | Action.AFTER_LAST_ASSIGNMENT
                ):
                    after += _parse(edit.code)
                case Action.APPEND:
                    first, *rest = _parse(edit.code)
                    after += [first.with_changes(leading_lines=[cst.EmptyLine(False)]), *rest]
                case Action.WRAP:
                    innermost = cst.Decorator(cst.parse_expression(edit.code))
                    decorators = [*itself[0].decorators, innermost]
                    itself[0] = itself[0].with_changes(decorators=decorators)
                case Action.ADD_CONDITION:
                    tests = (edit.code, cst.Module([]).code_for_node(itself[0].test))
                    both = cst.parse_expression("({}) and ({})".format(*tests))
                    itself[0] = itself[0].with_changes(test=both)
                case Action.REMOVE:
                    itself.clear()
                    _drop_docstring(groups, index)
                case Action.REPLACE_DOCSTRING:
                    _drop_docstring(groups, index)
                    after[:0] = _parse(edit.code)
                case Action.ADD_ARGUMENTS | Action.ADD_ELEMENTS:
                    itself[0] = _extend(itself[0], edit)
                case Action.REMOVE_ARGUMENT:
                    itself[0] = _without_argument(itself[0], edit.name)
        body = [line for group in groups for part in group for line in part]
        return updated_node.with_changes(body=body)


def _parse(code: str) -> Sequence[cst.BaseStatement]:
    return cst.parse_module(dedent(code).strip() + "\n").body


def _drop_docstring(groups: list[list[list[Any]]], field_index: int) -> None:
    for _, following, _ in groups[field_index + 1 : field_index + 2]:
        following[:] = [line for line in following if not m.matches(line, DOCSTRING)]


def _extend(line: Any, edit: Edit) -> Any:
    value = line.body[0].value
    is_call = edit.action is Action.ADD_ARGUMENTS
    field = "args" if is_call else "elements"
    additions = getattr(cst.parse_expression(edit.code), field)
    if not getattr(value, field):
        return line.deep_replace(value, value.with_changes(**{field: additions}))
    *items, last = getattr(value, field)
    # The last comma carries the indentation of the closing bracket.
    separator = items[-1].comma if items else cst.MaybeSentinel.DEFAULT
    items += [item.with_changes(comma=separator) for item in (last, *additions)]
    items[-1] = items[-1].with_changes(comma=last.comma)
    return line.deep_replace(value, value.with_changes(**{field: items}))


def _without_argument(line: Any, name: str) -> Any:
    call = line.body[0].value
    kept = [item for item in call.args if not m.matches(item, m.Arg(keyword=m.Name(name)))]
    return line.deep_replace(call, call.with_changes(args=kept))
