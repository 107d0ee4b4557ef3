"""Rules match structure, and refuse source that they do not recognise."""

import ast
import subprocess
import sys

import pytest

from patcher.rewrite.rules import RULES_BY_FILE

from .trees import Tree


def without_comments(path):
    path.write_text(ast.unparse(ast.parse(path.read_text())))


def narrow_with_tabs_and_crlf(path):
    options = ["line-length=50", "format.indent-style='tab'", "format.line-ending='cr-lf'"]
    settings = [word for option in options for word in ("--config", option)]
    subprocess.run(
        [sys.executable, "-m", "ruff", "format", "--isolated", *settings, path], check=True
    )


@pytest.mark.parametrize(
    ("version", "reformat"),
    [
        ("0.24.0", without_comments),
        pytest.param("0.24.0", narrow_with_tabs_and_crlf, marks=pytest.mark.slow),
        pytest.param("0.36.0", without_comments, marks=pytest.mark.slow),
        ("0.36.0", narrow_with_tabs_and_crlf),
    ],
)
def test_reformatted_source_gets_the_same_patch(version, reformat, tmp_path):
    tree = Tree.stock(version, tmp_path / "reformatted")
    for name in RULES_BY_FILE:
        if (tree.package / name).exists():
            reformat(tree.package / name)
    before = tree.snapshot()
    usual = Tree.patched(version, tmp_path / "usual").run("--check")
    assert tree.run()["rules"] == usual["rules"]
    assert [tree.code("--check"), tree.code("--revert")] == [0, 0]
    assert tree.snapshot() == before


ANCHOR = "assert num_new_tokens > 0"


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (ANCHOR, f"pass  # {ANCHOR}", f"anchor `{ANCHOR}` matches 0 times"),
        (ANCHOR, f"{ANCHOR}\n{' ' * 20}{ANCHOR}", f"anchor `{ANCHOR}` matches 2 times"),
        ("def _request_remaining_blocks", "def _renamed", "_request_remaining_blocks is defined 0"),
    ],
)
def test_drifted_source_names_the_rule_and_nothing_is_written(tree, old, new, complaint):
    tree.edit(tree.scheduler, old, new)
    before = tree.snapshot()
    report = tree.run()
    assert report["exit_code"] == 4
    assert "rule policy-hooks does not fit vllm/v1/core/sched/scheduler.py" in report["error"]
    assert complaint in report["error"]
    assert tree.snapshot() == before


@pytest.mark.parametrize("content", [None, b"def (", b"\xff\xfe"])
def test_a_missing_or_broken_file_is_unsupported(tree, content):
    tree.scheduler.write_bytes(content) if content else tree.scheduler.unlink()
    before = tree.snapshot()
    assert tree.code() == 4
    assert tree.snapshot() == before
