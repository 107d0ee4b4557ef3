import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def documented_order():
    return re.findall(r"^\| `patcher/(\w+)` \|", (ROOT / "docs/development.md").read_text(), re.M)


def test_a_package_imports_only_from_those_listed_above_it():
    order = documented_order()
    assert set(order) == {path.parent.name for path in ROOT.glob("patcher/*/__init__.py")}
    for position, package in enumerate(order):
        for path in (ROOT / "patcher" / package).rglob("*.py"):
            nodes = ast.walk(ast.parse(path.read_text()))
            imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
            names = {m.split(".")[1] for m in imported if m and m.startswith("patcher.")}
            assert not names & set(order[position + 1 :]), path


def test_the_wheel_needs_no_benchmark_and_a_benchmark_no_test():
    for folder, others in (("patcher", "benchmarks|tests"), ("benchmarks", "tests")):
        for path in (ROOT / folder).rglob("*.py"):
            assert not re.search(rf"^\s*(from|import) ({others})\b", path.read_text(), re.M), path
