"""Turns a pattern, as `edits` defines it, into a libcst matcher."""

import dataclasses
import functools
from collections.abc import Sequence
from textwrap import dedent
from typing import Any

import libcst as cst
import libcst.matchers as m

_LAYOUT_FIELDS = frozenset(
    {"comma", "colon", "dot", "equal", "footer", "header", "indent", "lbrace", "lbracket"}
    | {"leading_lines", "lines_after_decorators", "lpar", "rbrace", "rbracket", "rpar", "semicolon"}
)
_ELLIPSIS_LINE = m.SimpleStatementLine([m.Expr(m.Ellipsis())])
DOCSTRING = m.SimpleStatementLine([m.Expr(m.SimpleString() | m.ConcatenatedString())])


@functools.cache
def statement_matcher(pattern: str) -> Any:
    return _matcher(cst.parse_statement(dedent(pattern).strip()))


@functools.cache
def search_matcher(pattern: str) -> Any:
    """Like `statement_matcher`, but a bare expression matches wherever it stands."""
    statement = cst.parse_statement(dedent(pattern).strip())
    if isinstance(statement, cst.SimpleStatementLine) and isinstance(statement.body[0], cst.Expr):
        return _matcher(statement.body[0].value)
    return _matcher(statement)


def _matcher(node: Any) -> Any:
    if isinstance(node, cst.Ellipsis) or _is_any_body(node) or _is_any_target(node):
        return m.DoNotCare()
    if isinstance(node, cst.SimpleString):
        value = node.evaluated_value
        return m.MatchIfTrue(
            lambda other: isinstance(other, cst.SimpleString) and other.evaluated_value == value
        )
    if isinstance(node, cst.CSTNode):
        return getattr(m, type(node).__name__)(
            **{
                field.name: _matcher(getattr(node, field.name))
                for field in dataclasses.fields(node)
                if field.name not in _LAYOUT_FIELDS and "whitespace" not in field.name
            }
        )
    if isinstance(node, Sequence) and not isinstance(node, str):
        return [m.ZeroOrMore() if _is_any_run(item) else _matcher(item) for item in node]
    return m.DoNotCare() if node is None or node is cst.MaybeSentinel.DEFAULT else node


def _is_any_target(node: Any) -> bool:
    return isinstance(node, cst.Name) and node.value == "_"


def _is_any_body(node: Any) -> bool:
    return isinstance(node, cst.SimpleStatementSuite) and m.matches(
        node.body[0], m.Expr(m.Ellipsis())
    )


def _is_any_run(node: cst.CSTNode) -> bool:
    return m.matches(
        node, _ELLIPSIS_LINE | m.Arg(m.Ellipsis(), keyword=None) | m.Element(m.Ellipsis())
    )
