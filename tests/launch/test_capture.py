import pytest

from patcher.errors import UserError
from patcher.serve.knobs.table import CAPTURE_SIZE, SEQUENCES
from patcher.serve.launch.capture import round_down, round_up
from tests.launch.helpers import plan

RIVALS = [
    """--compilation-config '{"max_cudagraph_capture_size": 64}'""",
    "-cc.max_cudagraph_capture_size=64",
    "--compilation_config.cudagraph_capture_sizes+ 1,2",
    "--cudagraph-capture-sizes 1 2 4",
]


@pytest.fixture
def profile(tmp_path):
    path = tmp_path / "capture.yaml"
    path.write_text("max_cudagraph_capture_size: 48\nmax_num_seqs: 48\n")
    return str(path)


def test_rounding_follows_vllms_grid():
    grid = [1, 2, 4, *range(8, 256, 8), *range(256, 1025, 16)]
    for size in range(1, 1025):
        assert round_down(size) == max(step for step in grid if step <= size)
        assert round_up(size) == min(step for step in grid if step >= size)


@pytest.mark.parametrize(
    ("arguments", "size"),
    [
        ("", 48),
        ("--max-num-seqs 50", 56),
        ("--spec-tokens 2", 144),
        ("""-sc '{"num_speculative_tokens": 3}'""", 192),
        ("--speculative-config.num_speculative_tokens 1", 96),
        ("--max-num-seqs 50 --enforce-eager", 48),
        *((rival, None) for rival in RIVALS),
    ],
)
def test_a_profiles_size_yields(profile, arguments, size):
    assert plan(arguments, PROFILE=profile).settings.value(CAPTURE_SIZE) == size


def test_a_profiles_sequences_yield():
    settings = plan(PROFILE="trace-round1", MAX_CUDAGRAPH_CAPTURE_SIZE="36").settings
    assert settings.value(SEQUENCES) == 32
    assert "down to 32" in settings.notes[0]


def test_a_size_below_vllms_own_sequences_is_warned_of():
    [warning] = plan(PROFILE="adaptive", MAX_CUDAGRAPH_CAPTURE_SIZE="96").settings.warnings
    assert "covers 96 sequences" in warning
    assert plan(PROFILE="adaptive", MAX_CUDAGRAPH_CAPTURE_SIZE="256").settings.warnings == []


def test_rounding_can_uncover_the_sequences():
    with pytest.raises(UserError, match="set MAX_CUDAGRAPH_CAPTURE_SIZE to 56 or more"):
        plan(MAX_CUDAGRAPH_CAPTURE_SIZE="50", MAX_NUM_SEQS="50")


def test_a_size_that_covers_the_budget_is_enough():
    launch = plan(MAX_CUDAGRAPH_CAPTURE_SIZE="50", MAX_NUM_SEQS="50", MAX_NUM_BATCHED_TOKENS="50")
    assert launch.settings.notes == []


@pytest.mark.parametrize("rival", RIVALS)
def test_two_explicit_sizes_conflict(rival):
    with pytest.raises(UserError, match=r"MAX_CUDAGRAPH_CAPTURE_SIZE=96 .* conflicts"):
        plan(rival, MAX_CUDAGRAPH_CAPTURE_SIZE="96")
