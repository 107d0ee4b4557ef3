"""The life of a tree: patch, check, diff, upgrade, revert."""

import ast
import compileall
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from patcher.cli.main import main
from patcher.rewrite import operations, payload, plan
from patcher.rewrite.edits import ENGINE_ARGS
from patcher.rewrite.record import RECORD_FILE, digest
from patcher.rewrite.rules import RULES, RULES_BY_FILE
from patcher.rewrite.rules.engine_flags import RULE as FLAGS

from .trees import RELEASES, Tree

UPSTREAM = {"0.24.0": {"aborted-offload", "compile-cache"}}
UPSTREAM["0.32.0"] = UPSTREAM["0.24.0"] | {
    "api-key",
    "loaded-prompt",
    "prefill-graph-draft",
    "prefill-graph-v2",
    "priority-preemption",
    "two-images",
}
UPSTREAM["0.36.0"] = UPSTREAM["0.32.0"] - {"compile-cache"} | {
    "prefill-graph",
    "seeded-on-cpu",
    "whole-prompt-encoder",
    "whole-prompt-threshold",
}


@pytest.mark.parametrize("version", RELEASES)
def test_patch_check_and_revert(version, tmp_path):
    tree = Tree.stock(version, tmp_path)
    stock = tree.snapshot()
    assert tree.code("--check") == 1
    report = tree.run()
    assert (report["exit_code"], report["vllm_version"]) == (0, version)
    assert report["left_out"] == {}
    assert {rule for rule, how in report["rules"].items() if how == "upstream"} == UPSTREAM[version]
    assert tree.code("--check") == 0
    patched = tree.snapshot()
    assert tree.run()["changed"] == []
    assert tree.snapshot() == patched
    assert tree.code("--revert") == 0
    assert tree.snapshot() == stock
    assert tree.code("--revert") == 0


def test_check_prints_the_path_and_version(patched, capsys):
    assert main(["patch", "--check", "--root", str(patched.package)]) == 0
    assert f"vLLM 0.24.0 at {patched.package}: patched" in capsys.readouterr().out


def test_the_diff_writes_nothing_and_is_the_patch(tree, tmp_path):
    before = tree.snapshot()
    diff = tree.run("--diff")["diff"]
    assert tree.snapshot() == before
    subprocess.run(["git", "apply", "-"], input=diff, text=True, cwd=tree.root, check=True)
    assert (
        tree.scheduler.read_text() == Tree.patched("0.24.0", tmp_path / "b").scheduler.read_text()
    )


@pytest.mark.parametrize("name", ["v1/core/sched/scheduler.py", "_prefill/engine/settings.py"])
def test_a_later_edit_is_reported_and_never_destroyed(patched, name):
    with (patched.package / name).open("a") as stream:
        stream.write("HOTFIX = 1\n")
    before = patched.snapshot()
    assert patched.run("--check")["problems"] == [f"vllm/{name} was edited after patching"]
    assert [patched.code(*action) for action in (["--check"], ["--revert"], [])] == [3, 3, 3]
    assert patched.snapshot() == before


def test_a_missing_policy_file_is_found_and_repaired(patched):
    (patched.package / "_prefill/engine/settings.py").unlink()
    assert patched.run("--check")["state"] == "partial"
    assert [patched.code(), patched.code("--check")] == [0, 0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("self.prefill_policy.offer_next()", "True"),
        ("@prefill_hooks.schedule", "# @prefill_hooks.schedule"),
        ("@prefill_hooks.add_request", "@prefill_hooks.schedule"),
    ],
)
def test_a_matching_record_is_no_proof_without_the_code(patched, old, new):
    patched.edit(patched.scheduler, old, new)
    record = json.loads((patched.package / RECORD_FILE).read_text())
    record["files"]["v1/core/sched/scheduler.py"]["patched"] = digest(
        patched.scheduler.read_bytes()
    )
    (patched.package / RECORD_FILE).write_text(json.dumps(record))
    report = patched.run("--check")
    assert report["exit_code"] == 3
    assert "rule policy-hooks" in report["problems"][0]


def test_vllm_upgraded_over_a_patched_tree_is_stock_again(patched):
    Tree.stock("0.36.0", patched.root)
    upgraded = patched.scheduler.read_bytes()
    assert [patched.code(*a) for a in (["--check"], [], ["--check"], ["--revert"])] == [1, 0, 0, 0]
    assert patched.scheduler.read_bytes() == upgraded


def test_a_tree_patched_by_an_older_tool_upgrades_in_one_run(tree, monkeypatch):
    stock = tree.snapshot()
    with monkeypatch.context() as older:
        files = payload.policy_files() | {
            "_prefill/gone.py": b"",
            "_prefill/engine/settings.py": b"OLD = 1\n",
        }
        older.setattr(plan, "policy_files", lambda left_out: files)
        older.setattr(operations, "fingerprint", lambda: "older")
        older.setitem(RULES_BY_FILE, ENGINE_ARGS, [replace(FLAGS, edits=FLAGS.edits[:1])])
        tree.run()
    assert tree.run("--check")["state"] == "other-version"
    assert [tree.code(), tree.code("--check")] == [0, 0]
    assert not (tree.package / "_prefill/gone.py").exists()
    assert tree.code("--revert") == 0
    assert tree.snapshot() == stock


def test_sub_packages_are_patched_checked_upgraded_and_reverted(tree, tmp_path, monkeypatch):
    def ship(*names):
        shutil.rmtree(source, ignore_errors=True)
        for name in ("__init__.py", *names):
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_text(f"NAME = {name!r}\n")
        assert [tree.code(), tree.code("--check")] == [0, 0]
        compileall.compile_dir(copied, quiet=1)

    stock, source, copied = tree.snapshot(), tmp_path / "policy", tree.package / "_prefill"
    monkeypatch.setattr(payload.policy, "__file__", str(source / "__init__.py"))
    ship("a/__init__.py", "a/b/__init__.py", "a/b/deep.py", "c.py")
    (copied / "a/b/deep.py").unlink()
    assert tree.run("--check")["problems"] == ["vllm/_prefill/a/b/deep.py is missing"]
    ship("a.py", "c/__init__.py")
    assert {path.name for path in copied.iterdir()} == {"__init__.py", "__pycache__", "a.py", "c"}
    assert not list(copied.glob("__pycache__/c.*"))
    assert tree.code("--revert") == 0
    assert tree.snapshot() == stock


@pytest.mark.parametrize(
    ("record", "message"),
    [('{"format": 2}', "newer vllm-prefill"), ("{", "is damaged"), (None, "no revert record")],
)
def test_an_unusable_record_changes_nothing(patched, record, message):
    path = patched.package / RECORD_FILE
    path.write_text(record) if record else path.unlink()
    before = patched.snapshot()
    report = patched.run("--revert")
    assert report["exit_code"] == 3
    assert message in report["error"]
    assert patched.snapshot() == before


def test_an_untested_release_warns_or_is_refused(tree, capsys):
    tree.call_it("0.99.0")
    assert tree.code("--require-tested") == 4
    assert tree.code("--check") == 1
    assert tree.code() == 0
    assert "warning: vLLM 0.99.0 is untested" in capsys.readouterr().err


def test_check_loads_neither_vllm_nor_torch_nor_libcst(patched):
    program = (
        "import sys; from patcher.cli.main import main; "
        f"assert main(['patch', '--check', '--root', {str(patched.root)!r}]) == 0; "
        "assert not {'vllm', 'torch', 'libcst'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_policy_imports_only_itself_and_what_vllm_brings():
    allowed = sys.stdlib_module_names | {"msgspec", "numpy", "starlette", "vllm", "yaml"}
    for name, source in payload.policy_files().items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                assert {a.name.partition(".")[0] for a in node.names} <= allowed, name
            elif isinstance(node, ast.ImportFrom):
                assert node.level <= name.count("/"), name
                assert node.level or node.module.partition(".")[0] in allowed, name


def test_the_docs_list_exactly_the_rules_with_their_features_and_releases():
    page = (Path(__file__).parents[2] / "docs/patch.md").read_text()
    table = page.split("## Rules")[1].split("\n## ")[0]
    rows = [line.split("|")[1:4] for line in table.splitlines() if line.startswith("| `")]
    listed = [
        (name, feature.strip(" `") or name, fixed_in.strip())
        for names, feature, fixed_in in rows
        for name in names.split("`")[1::2]
    ]
    assert sorted(listed) == sorted((r.name, r.feature, r.fixed_in or "") for r in RULES)
