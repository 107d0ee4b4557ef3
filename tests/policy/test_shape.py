"""The policy package: who may import whom."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "patcher/policy"


def documented_order():
    table = (ROOT / "docs/architecture.md").read_text().split("| Part |")[1]
    return re.findall(r"`(\w+)/?`", "".join(row.split("|")[1] for row in table.splitlines()[2:]))


def imported_modules(path):
    folder = path.relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (*folder[: len(folder) + 1 - node.level], *(node.module or "").split("."))
            base = tuple(filter(None, base))
            is_package = PACKAGE.joinpath(*base).is_dir()
            yield from ((*base, alias.name) if is_package else base for alias in node.names)


def test_each_part_imports_only_from_those_listed_above_it():
    order = documented_order()
    modules = [path for path in PACKAGE.rglob("*.py") if path.name != "__init__.py"]
    part_of = {path: path.relative_to(PACKAGE).with_suffix("").parts[0] for path in modules}
    assert set(order) == set(part_of.values())
    for path, part in part_of.items():
        imported = {module[0] for module in imported_modules(path)}
        assert imported <= set(order[: order.index(part) + 1]), path


def test_no_modules_import_each_other():
    graph = {
        path.relative_to(PACKAGE).with_suffix("").parts: set(imported_modules(path))
        for path in PACKAGE.rglob("*.py")
    }
    assert any(graph.values())
    TopologicalSorter(graph).prepare()


def test_a_feature_stands_alone():
    """It imports no other feature, and reaches no private member but its own."""
    catalogue = set(imported_modules(PACKAGE / "features/catalogue.py"))
    assert len(catalogue) > 1
    for module in catalogue:
        path = PACKAGE.joinpath(*module).with_suffix(".py")
        assert not catalogue & set(imported_modules(path)), path
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and re.match(r"_(?!_|replace|fields)", node.attr):
                assert ast.unparse(node.value) == "self", f"{path}:{node.lineno}"
