import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def documented_order():
    page = (ROOT / "docs/development.md").read_text()
    return re.findall(r"^\| `(patcher/[\w/]+)` \|", page, re.M)


def test_a_package_imports_only_from_those_listed_above_it():
    order, groups = documented_order(), ("patcher/serve", "patcher/lab")
    found = (path for name in ("patcher", *groups) for path in ROOT.glob(f"{name}/*/__init__.py"))
    assert {*order, *groups} == {str(path.parent.relative_to(ROOT)) for path in found}
    for position, package in enumerate(order):
        below = tuple(f"{name.replace('/', '.')}." for name in order[position + 1 :])
        for path in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom):
                    assert not f"{node.module}.{node.names[0].name}.".startswith(below), path


def test_the_wheel_needs_no_benchmark_and_a_benchmark_no_test():
    for folder, others in (("patcher", "benchmarks|tests"), ("benchmarks", "tests")):
        for path in (ROOT / folder).rglob("*.py"):
            assert not re.search(rf"^\s*(from|import) ({others})\b", path.read_text(), re.M), path
