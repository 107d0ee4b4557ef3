"""The install survives kills, full disks, rivals, links and old bytecode."""

import errno
import itertools
import os
import py_compile
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from patcher.rewrite import payload, status
from patcher.rewrite.edits import ENVS, SCHEDULER_CONFIG, STATS
from patcher.rewrite.rules import RULES_BY_FILE

from .trees import Tree

WRITES = ("replace", "unlink", "mkdir", "rmdir", "link", "fsync", "chmod")


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Makes the tree that an action starts from.

    Failing at every write in turn takes the square of the patch's size, so it is cut to three
    edited files and ten new ones, in two folders.
    """
    whole = dict(RULES_BY_FILE)
    for name in set(whole) - {ENVS, SCHEDULER_CONFIG, STATS}:
        del RULES_BY_FILE[name]
    for name in (f"{folder}{stem}.py" for folder in ("", "sub/") for stem in ("__init__", *"abcd")):
        (tmp_path / "policy" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "policy" / name).write_text("A = 1\n")
    monkeypatch.setattr(payload.policy, "__file__", str(tmp_path / "policy/__init__.py"))

    def tree_for(action, name="tree"):
        tree = Tree.stock("0.24.0", tmp_path / name)
        if action:
            tree.run()
        return tree

    yield tree_for
    RULES_BY_FILE.clear()
    RULES_BY_FILE.update(whole)


def fail_at_write(number, failure, setattr):
    """Calls `failure` in place of the write with that number. Returns the count of writes."""
    writes = itertools.count()

    def guard(real):
        return lambda *args, **kwargs: (
            failure() if next(writes) == number else real(*args, **kwargs)
        )

    for name in WRITES:
        setattr(os, name, guard(getattr(os, name)))
    return writes


def killed_at_write(tree, number, action):
    if (child := os.fork()) == 0:
        try:
            fail_at_write(number, lambda: os._exit(9), setattr)
            tree.run(*action)
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9


def python_files(snapshot):
    return {name: entry for name, entry in snapshot.items() if name.endswith(".py")}


@pytest.mark.parametrize("action", [[], ["--revert"]], ids=["patch", "revert"])
def test_a_kill_at_any_write_is_reported_truthfully_and_repaired(action, start):
    reference = start([], "reference")
    stock = reference.snapshot()
    reference.run()
    patched = python_files(reference.snapshot())
    seen = set()
    for number in itertools.count():
        tree = start(action)
        if not killed_at_write(tree, number, action):
            break
        files = python_files(tree.snapshot())
        is_stock = all(files[f"vllm/{name}"] == stock[f"vllm/{name}"] for name in RULES_BY_FILE)
        verdict = tree.code("--check")
        assert verdict == (0 if files == patched else 1 if is_stock else 3)
        seen.add(verdict)
        if number % 2:
            assert tree.code() == 0
            assert python_files(tree.snapshot()) == patched
        assert tree.code("--revert") == 0
        assert tree.snapshot() == stock
        shutil.rmtree(tree.root)
    assert seen == {0, 1, 3}


@pytest.mark.parametrize("action", [[], ["--revert"]], ids=["patch", "revert"])
def test_a_full_disk_at_any_write_changes_nothing(action, start, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    failures = 0
    for number in itertools.count():
        tree = start(action)
        before = tree.snapshot()
        with monkeypatch.context() as disk:
            writes = fail_at_write(number, full, disk.setattr)
            report = tree.run(*action)
        if report["exit_code"]:
            assert report["exit_code"] == 5
            assert report["error"].endswith("No space left on device. Nothing changed.")
            assert tree.snapshot() == before
            failures += 1
        else:  # the write was only a flush or a clean-up
            assert report["state"] == ("unpatched" if action else "patched")
        shutil.rmtree(tree.root)
        if next(writes) <= number:
            break
    assert failures > 20


def test_two_patchers_at_once_do_not_interleave(tree):
    stock = tree.snapshot()
    command = [sys.executable, "-m", "patcher", "patch", "--root", tree.root]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    outputs = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    assert sum("no files changed" in output for output in outputs) == 1
    assert tree.code("--revert") == 0
    assert tree.snapshot() == stock


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_files_linked_from_a_cache_are_replaced_not_written_through(link, tree, tmp_path):
    cached = tree.snapshot()
    linked = Tree(tmp_path / "venv")
    shutil.copytree(tree.package, linked.package, copy_function=link)
    assert [linked.code(), linked.code("--check")] == [0, 0]
    assert tree.snapshot() == cached
    assert linked.code("--revert") == 0
    assert linked.snapshot() == cached


def test_a_folder_linked_from_elsewhere_is_refused(tree, tmp_path):
    shared = (tree.package / "config").rename(tmp_path / "shared")
    (tree.package / "config").symlink_to(shared)
    assert [tree.code(), tree.code("--check")] == [5, 1]


def test_modes_are_kept_and_new_files_ignore_the_umask(tree):
    tree.scheduler.chmod(0o440)
    umask = os.umask(0o077)
    try:
        tree.run()
    finally:
        os.umask(umask)
    assert tree.scheduler.stat().st_mode & 0o777 == 0o440
    for new, model in [
        ("_prefill/engine/settings.py", "__init__.py"),
        ("_prefill", "."),
        (".vllm-prefill", "."),
    ]:
        assert (tree.package / new).stat().st_mode == (tree.package / model).stat().st_mode


def test_stale_bytecode_is_removed_and_detected(tree):
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    cached = tree.root / py_compile.compile(tree.scheduler, invalidation_mode=unchecked)
    stale = cached.read_bytes()
    tree.run()
    assert not cached.exists()
    cached.write_bytes(stale)
    assert "stale bytecode" in tree.run("--check")["problems"][0]
    assert tree.code() == 0
    assert not cached.exists()


@pytest.fixture
def public_folder():
    """Other users cannot enter pytest's own folders."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def test_a_read_only_tree_can_be_checked_but_not_changed(public_folder):
    patched = Tree.patched("0.24.0", public_folder)
    for path in (patched.package, *patched.package.rglob("*")):
        path.chmod(0o555 if path.is_dir() else 0o444)
    before = patched.snapshot()
    if (child := os.fork()) == 0:
        codes = None
        try:
            if os.geteuid() == 0:  # root ignores modes, and nobody cannot enter root's folders
                patched.code("--check")
                files = payload.policy_files()
                payload.policy_files = status.policy_files = lambda left_out=(): files
                os.setuid(65534)
            codes = [patched.code("--check"), patched.code(), patched.code("--revert")]
        finally:
            os._exit(codes != [0, 0, 5])
    assert os.waitpid(child, 0)[1] == 0
    assert patched.snapshot() == before
