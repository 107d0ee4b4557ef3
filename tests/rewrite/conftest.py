import pytest

from .trees import Tree


@pytest.fixture
def tree(tmp_path):
    return Tree.stock("0.24.0", tmp_path)


@pytest.fixture
def patched(tmp_path):
    return Tree.patched("0.24.0", tmp_path)
