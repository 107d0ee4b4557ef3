"""Changes real source as a new release might: a statement moves, or a definition is renamed."""

import ast
import functools
from textwrap import indent

import libcst as cst

from patcher.rewrite.edits import Action, Edit, Rule
from patcher.rewrite.locate import locate

parse_cst = functools.lru_cache(maxsize=2)(cst.parse_module)
parse_ast = functools.lru_cache(maxsize=2)(ast.parse)


def definition(text, scope):
    node = parse_ast(text)
    for name in scope.split("."):
        node = next(child for child in node.body if getattr(child, "name", None) == name)
    return node


def rename(path, scope):
    text = path.read_text()
    node, lines = definition(text, scope), text.splitlines(keepends=True)
    lines[node.lineno - 1] = lines[node.lineno - 1].replace(node.name, f"{node.name}_v2", 1)
    path.write_text("".join(lines))


def move_into_a_helper(path, scope, anchor):
    text = path.read_text()
    module = parse_cst(text)
    block, index = locate(module, Rule("", "", "", (Edit(Action.REMOVE, scope, anchor),)))[0]
    wanted = ast.parse(module.code_for_node(block.body[index])).body[0]
    (node,) = (
        node
        for node in ast.walk(definition(text, scope))
        if type(node) is type(wanted) and ast.dump(node) == ast.dump(wanted)
    )
    lines = text.splitlines(keepends=True)
    span = slice(node.lineno - 1, node.end_lineno)
    lines[span] = [
        f"{' ' * node.col_offset}async def helper():\n",
        indent("".join(lines[span]), "    "),
    ]
    path.write_text("".join(lines))
