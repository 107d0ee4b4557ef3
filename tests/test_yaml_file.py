import pytest

from patcher.errors import UserError
from patcher.yaml_file import MAX_BYTES, read_nodes, read_values


@pytest.mark.parametrize("read", [read_nodes, read_values])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: " + b"[" * 5000 + b"]" * 5000, "nested too deeply"),
        (b"#" * (MAX_BYTES + 1), "over 1 MiB"),
        (b'key: "secret', "not valid YAML"),
        (b"a: \xff", "not valid YAML"),
        (rb'a: "\UFFFFFFFF"', "not valid YAML"),
        (None, "cannot be read: No such file"),
    ],
    ids=["deep", "large", "unclosed", "bytes", "escape", "missing"],
)
def test_a_bad_file_is_named_and_not_quoted(tmp_path, read, content, message):
    if content:
        (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(UserError, match=f"^the profile .*{message}") as error:
        read(tmp_path / "a.yaml", "the profile")
    assert "secret" not in str(error.value)


def test_nodes_keep_the_text_and_values_do_not(tmp_path):
    (tmp_path / "a.yaml").write_text("a: 010\n", encoding="utf-16")
    assert read_nodes(tmp_path / "a.yaml", "").value[0][1].value == "010"
    assert read_values(tmp_path / "a.yaml", "") == {"a": 8}
