import os
from pathlib import Path

import pytest
import yaml

from patcher.errors import UserError
from patcher.serve.knobs.env_file import EnvFile
from patcher.serve.knobs.fleet import Fleet
from patcher.serve.knobs.resolve import resolve
from patcher.serve.knobs.saving import save_knobs
from patcher.serve.knobs.vllm_flags import switches_in
from patcher.serve.launch.plan import plan_launch

KNOBS = {"max_num_seqs": 8, "prefill_policy": "adaptive", "target_itl_ms": 47.5}
HOLD = {"enable_prefill_hold": True}
LINES = b"PROFILE=stock\nMAX_NUM_SEQS=8\nPREFILL_POLICY=adaptive\nTARGET_ITL_MS=47.5\n"


@pytest.mark.parametrize(
    "kept",
    [
        b"",
        b"# caf\xe9\n\n#MAX_NUM_SEQS=64\nKEY='a$b' # note\n",
        b'NOTE="two lines,\nMAX_NUM_SEQS=1"\n',
        b"\xef\xbb\xbfMODEL: a/b\nMAX_NUM_SEQS_OLD=3\n",
    ],
)
def test_other_lines_stay_byte_for_byte(tmp_path, kept):
    path = tmp_path / ".env"
    path.write_bytes(kept)
    for _ in range(2):
        save_knobs(path, KNOBS, overwrite=True)
        assert path.read_bytes() == kept + LINES


def test_knob_lines_change_in_place_and_stale_ones_go(tmp_path):
    path = tmp_path / ".env"
    path.write_bytes(
        b"A=1\r\n\r\nexport MAX_NUM_SEQS = 64\r\nMAX_NUM_PARTIAL_PREFILLS: 4\r\n"
        b"MAX_CUDAGRAPH_CAPTURE_SIZE=4\r\nMAX_NUM_SEQS=2\r\nB=2"
    )
    save_knobs(path, {"max_num_seqs": 8}, overwrite=True)
    assert path.read_bytes() == b"A=1\r\n\r\nMAX_NUM_SEQS=8\r\nB=2\r\nPROFILE=stock\r\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("EXTRA_ARGS=", "EXTRA_ARGS=--enable-prefill-hold"),
        (
            "EXTRA_ARGS=--cache_aware_admission_window=8 -x 1",
            "EXTRA_ARGS=-x 1 --enable-prefill-hold",
        ),
        (
            """EXTRA_ARGS=--a '{"b": 1}' --key ${KEY} # why""",
            """EXTRA_ARGS=--a '{"b": 1}' --key ${KEY} --enable-prefill-hold # why""",
        ),
        ('export EXTRA_ARGS: "-x #1"\r', 'export EXTRA_ARGS: "-x #1 --enable-prefill-hold"\r'),
        (
            "EXTRA_ARGS='--enable-prefill-hold a/b\n  --cache-aware-admission-window 8'",
            "EXTRA_ARGS='a/b --enable-prefill-hold'",
        ),
    ],
)
def test_stocks_flags_replace_those_of_an_earlier_answer_and_no_others(tmp_path, before, after):
    path = tmp_path / ".env"
    path.write_bytes(f"#EXTRA_ARGS=-y\n{before}\nA=1\n".encode())
    for _ in range(2):
        save_knobs(path, {}, overwrite=True, flags=HOLD)
        assert path.read_bytes().decode().startswith(f"#EXTRA_ARGS=-y\n{after}\nA=1\n")
    assert switches_in(EnvFile(path).variables()["EXTRA_ARGS"]) == HOLD
    save_knobs(path, KNOBS, overwrite=True)
    assert "hold" not in path.read_text()


def test_a_flags_value_from_a_models_config_stays_text(tmp_path):
    with pytest.raises(UserError, match="cannot be saved"):
        save_knobs(tmp_path / ".env", {}, overwrite=True, flags={"hf_overrides.a": "1 --b"})


def test_an_image_that_the_user_chose_stays(tmp_path):
    for image in ("first:1", "second:2"):
        save_knobs(tmp_path / ".env", {}, overwrite=True, fleet=Fleet(image=image))
    assert EnvFile(tmp_path / ".env").variables()["BASE_IMAGE"] == "first:1"


def test_a_file_of_secrets_stays_private_and_a_link_stays_a_link(tmp_path):
    real, link = tmp_path / "real", tmp_path / ".env"
    real.touch(0o600)
    link.symlink_to(real)
    save_knobs(link, KNOBS, overwrite=True)
    assert (link.is_symlink(), real.stat().st_mode & 0o777, real.read_bytes()) == (
        True,
        0o600,
        LINES,
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_what_root_writes_belongs_to_the_folders_owner(tmp_path):
    os.chown(tmp_path, 1234, 5678)
    save_knobs(tmp_path / ".env", KNOBS, overwrite=False)
    status = (tmp_path / ".env").stat()
    assert (status.st_uid, status.st_gid) == (1234, 5678)


def test_a_profile_reads_back(tmp_path):
    save_knobs(tmp_path / "mine.yaml", KNOBS, overwrite=False)
    assert resolve({}, {}, str(tmp_path / "mine.yaml")).values() == KNOBS


@pytest.mark.parametrize(
    ("name", "text", "overwrite", "words"),
    [
        (".env", "A=1\n", False, "--force"),
        (".env", "A=1\n\nKEY='s3cret\n", True, "line 3"),
        ("mine.yaml", "format: 1\n", False, "--force"),
        ("compose.yaml", "services: {}\n", True, "not a profile"),
    ],
)
def test_a_refused_file_is_unchanged(tmp_path, name, text, overwrite, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=words) as refusal:
        save_knobs(tmp_path / name, KNOBS, overwrite=overwrite)
    assert "s3cret" not in str(refusal.value)
    assert (tmp_path / name).read_text() == text


def test_values_are_read_as_compose_reads_them(tmp_path):
    (tmp_path / ".env").write_text('N=4\nexport A = "1K" # note\nB: ${N}\nC=${UNSET_HERE:-2}\n')
    assert EnvFile(tmp_path / ".env").variables() == {"N": "4", "A": "1K", "B": "4", "C": "2"}


@pytest.mark.parametrize(
    ("name", "knobs"),
    [
        ("adaptive", KNOBS),
        ("stock", {"max_num_batched_tokens": 1024, "long_prefill_token_threshold": 256}),
        ("slots", {"max_num_partial_prefills": 3, "long_prefill_token_threshold": 4096}),
    ],
)
def test_what_the_first_release_saved_means_the_same(name, knobs):
    saved = Path(__file__).with_name("saved_by_0.1.0") / name
    for environ in (EnvFile(saved.with_suffix(".env")).variables(), {"PROFILE": f"{saved}.yaml"}):
        settings = plan_launch([], environ).settings
        assert (settings.values(), settings.policy, settings.warnings) == (knobs, name, [])


def test_both_kubernetes_forms_start_the_same_server(tmp_path):
    knobs = KNOBS | {"kv_offload_gib": 1, "target_ttft_ms": 900, "shed_late": 1}
    path, saved = tmp_path / "values.yaml", {}
    fleet = Fleet("a/b", 2, 3, options={"max_model_len": 4096})
    for form in ("env", "args"):
        save_knobs(path, knobs, overwrite=True, kubernetes=form, flags=HOLD, fleet=fleet)
        saved |= yaml.safe_load(path.read_text())
    command = plan_launch([], {each["name"]: each["value"] for each in saved["env"]}).command
    assert (sorted(command[2:]), saved["replicas"]) == (sorted(saved["args"]), 3)
    assert "--max-model-len 4096" in " ".join(command)


def test_a_charts_own_values_are_not_replaced(tmp_path):
    (tmp_path / "values.yaml").write_text("env: []\n")
    with pytest.raises(UserError, match="not replaced"):
        save_knobs(tmp_path / "values.yaml", KNOBS, overwrite=True, kubernetes="env")


def test_a_models_name_stays_text(tmp_path):
    env_file, values = tmp_path / ".env", tmp_path / "values.yaml"
    save_knobs(env_file, {}, overwrite=True, fleet=Fleet("/my models/#1"))
    with pytest.raises(UserError, match="cannot hold"):
        save_knobs(env_file, {}, overwrite=True, fleet=Fleet("a\nPORT=1"))
    assert EnvFile(env_file).variables()["MODEL"] == "/my models/#1"
    save_knobs(values, {}, overwrite=True, kubernetes="args", fleet=Fleet("$(KEY)"))
    assert yaml.safe_load(values.read_text())["args"][0] == "$$(KEY)"
