import pytest

from patcher.errors import UserError
from patcher.serve.knobs.profiles import load_profile, shipped_profiles
from patcher.serve.knobs.resolve import resolve
from patcher.serve.knobs.table import BUDGET, LONG_SLOTS, SEQUENCES, SLOTS


def test_trace_round1():
    assert resolve({}, {"PROFILE": "trace-round1"}).values() == {
        "max_num_batched_tokens": 4096,
        "max_num_seqs": 48,
        "max_num_partial_prefills": 2,
        "max_long_partial_prefills": 2,
        "long_prefill_token_threshold": 24576,
        "prefill_policy": "slots",
    }


@pytest.mark.parametrize(("name", "more"), [("adaptive", {}), ("agents", {"max_cold_wait_s": 360})])
def test_the_adaptive_profiles_set_no_target_and_no_limit(name, more):
    assert resolve({}, {}, name).values() == {"prefill_policy": "adaptive"} | more


def test_stock_is_empty():
    assert load_profile("stock") == {}


def test_mixed_keeps_slots_for_short_prompts():
    mixed = load_profile("mixed")
    assert mixed[LONG_SLOTS] < mixed[SLOTS]


@pytest.mark.parametrize("name", shipped_profiles())
def test_shipped_profiles_need_no_adjustment(name):
    assert resolve({}, {}, profile=name).notes == []


def test_a_file_is_read_as_meant(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_bytes(
        b"\xef\xbb\xbfmax-num-batched-tokens: 8K\r\nmax_num_seqs: 010\r\ntarget_itl_ms:\r\n"
    )
    assert load_profile(str(path)) == {BUDGET: 8192, SEQUENCES: 10}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"max_num_seq: 4", "unknown key 'max_num_seq'; did you mean max_num_seqs"),
        (b"zzz: 4", "the keys are max_num_batched_tokens"),
        (b"max_num_seqs: two", "PROFILE .* sets max_num_seqs to 'two'"),
        (b"max_num_seqs: true", "to 'true'"),
        (b"max_num_seqs: [1]", "line 1"),
        (b"max_num_seqs: 1\nmax-num-seqs: 2", "twice"),
        (b"format: 2", "format to '2'"),
        (b"- 1", "must hold"),
        (b"a: [", "not valid YAML"),
        pytest.param(b"a: " + b"[" * 5000 + b"]" * 5000, "nested too deeply", id="deep"),
        (b"\x80\x81", "not valid YAML"),
        (b"max_num_seqs: 9\nmax_num_batched_tokens: 8", r"MAX_NUM_SEQS=9 \(profile\) is above"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, content, message):
    path = tmp_path / "mine.yaml"
    path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        resolve({}, {"PROFILE": str(path)})


@pytest.mark.parametrize(
    ("name", "message"), [("fast", "mixed, stock, trace-round1"), ("no/such.yaml", "No such file")]
)
def test_a_missing_profile(name, message):
    with pytest.raises(UserError, match=message):
        load_profile(name)


@pytest.mark.parametrize("content", [b"", b"\r\n", b"\xef\xbb\xbf", b"\xff\xfe\r\0\n\0"])
def test_an_empty_file_is_no_profile(tmp_path, content):
    path = tmp_path / "exported.yaml"
    path.write_bytes(content)
    with pytest.raises(UserError, match=r"exported\.yaml is empty"):
        load_profile(str(path))
