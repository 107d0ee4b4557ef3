"""Finding the vLLM that the interpreter would import."""

import importlib.util
import sys
from types import SimpleNamespace

from patcher.cli.main import main
from patcher.rewrite.install import find_install

from .trees import Tree


def test_no_vllm_is_a_usage_error(tmp_path, capsys):
    assert main(["patch", "--root", str(tmp_path)]) == 2
    assert f"no vLLM in {tmp_path}" in capsys.readouterr().err


def test_the_first_on_the_path_is_used_and_a_second_is_reported(tmp_path, monkeypatch, capsys):
    second = Tree.stock("0.35.0", tmp_path / "second")
    first = Tree.patched("0.24.0", tmp_path / "first")
    monkeypatch.syspath_prepend(second.root)
    monkeypatch.syspath_prepend(first.root)
    assert main(["patch", "--check"]) == 0
    output = capsys.readouterr()
    assert str(first.package) in output.out
    assert f"a second vLLM on the path is left alone: {second.package}" in output.err


def test_an_editable_install_is_found_through_its_import_hook(tree, monkeypatch):
    def find_spec(name, path=None, target=None):
        init = tree.package / "__init__.py"
        return importlib.util.spec_from_file_location(name, init) if name == "vllm" else None

    monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=find_spec), *sys.meta_path])
    assert find_install().package == tree.package
    assert [main(["patch"]), tree.code("--check")] == [0, 0]
