"""Looks for each rule's code in a patched file, with the standard library's parser."""

import ast
from collections.abc import Iterable
from textwrap import dedent

from patcher.rewrite.edits import Action, Edit, Rule

_Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


def rules_without_evidence(
    source: bytes, rules: Iterable[Rule], made: dict[str, list[int]]
) -> list[str]:
    """Names of the rules with an edit that is missing from the code itself."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):
        return [rule.name for rule in rules]
    scopes: dict[str, str] = {}

    def is_present(edit: Edit) -> bool:
        found = _definition(module, edit.scope)
        if edit.action is Action.WRAP:
            return edit.code in map(ast.unparse, getattr(found, "decorator_list", ()))
        if edit.scope not in scopes:
            body = found.body if found else []
            scopes[edit.scope] = _flat([s for s in body if not isinstance(s, _Definition)])
        return all(fragment in scopes[edit.scope] for fragment in _fragments(edit))

    return [
        rule.name
        for rule in rules
        if not all(
            is_present(edit)
            for index, edit in enumerate(rule.edits)
            # The record is believed only about edits that depend on the release.
            if index in made.get(rule.name, ()) or not (rule.upstream or edit.when or edit.unless)
        )
    ]


def _definition(module: ast.Module, scope: str) -> ast.Module | _Definition | None:
    found: ast.Module | _Definition | None = module
    for name in filter(None, scope.split(".")):
        body = found.body if found else []
        found = next((s for s in body if isinstance(s, _Definition) and s.name == name), None)
    return found


def _fragments(edit: Edit) -> list[str]:
    statements = ast.parse(dedent(edit.code).strip()).body
    if edit.action in (Action.ADD_ARGUMENTS, Action.ADD_ELEMENTS):
        items = ast.walk(statements[0])
        return [ast.unparse(item) for item in items if isinstance(item, ast.keyword | ast.Constant)]
    return [_flat([statement]) for statement in statements]


def _flat(statements: list[ast.stmt]) -> str:
    return " ".join(" ".join(ast.unparse(statement) for statement in statements).split())
