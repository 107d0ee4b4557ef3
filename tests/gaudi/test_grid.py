import pytest
from hypothesis import given
from hypothesis import strategies as st

from patcher.errors import UserError
from patcher.serve.gaudi.bucket_file import file_lines, prompt_graphs, stated_limits
from patcher.serve.gaudi.grid import Grid, Lengths, batch_sizes_for, grid_buckets
from patcher.serve.gaudi.shapes import Limits, by_batch_size
from tests.gaudi.helpers import SERVER, any_limits, read_file, seeded


def rows(lengths, batch_sizes, limits=SERVER):
    return by_batch_size(grid_buckets(Grid(Lengths(*lengths), batch_sizes), limits))


def test_each_batch_size_gets_its_own_range():
    assert rows((512, 1536, 128), [1, 8, 128]) == {
        1: list(range(4, 13)),
        8: list(range(32, 97, 8)),
        128: [*range(512, 1537, 128), 3072, 6144, 3 * 3282],
    }


@seeded
@given(st.integers(1, 3000), st.integers(0, 3000), st.integers(1, 700))
def test_the_grid_follows_the_formula_and_includes_the_maximum(minimum, span, step):
    maximum = minimum + span
    expected = {8 * -(-length // 128) for length in (*range(minimum, maximum, step), maximum)}
    assert rows((minimum, maximum, step), [8, 128])[8] == sorted(expected)


def test_an_unknown_cache_does_not_bound_the_worst_case():
    assert rows((512, 512, 1), [128], Limits(16384, 128, 8192))[128][-1] == 128 * 128


def test_no_bucket_is_beyond_what_the_cache_allows():
    assert rows((8192, 16384, 4096), [128])[128] == [8192, 3 * 3282]


def test_a_full_batch_is_always_among_the_sizes():
    limits = Limits(4096, 48, 2048)
    assert batch_sizes_for(limits, None) == [1, 2, 4, 8, 16, 32, 48]
    assert batch_sizes_for(limits, [8, 1]) == [1, 8, 48]


def test_a_vast_grid_is_refused_without_being_built():
    with pytest.raises(UserError, match="over 2000 decode graphs"):
        rows((1, 10**15, 1), [1], Limits(10**15, 1, 2048))


@seeded
@given(any_limits, st.data())
def test_the_file_covers_the_worst_case_with_nothing_that_the_plugin_would_drop(limits, data):
    maximum = data.draw(st.integers(1, limits.model_length))
    lengths = Lengths(data.draw(st.integers(1, maximum)), maximum, 512)
    buckets = grid_buckets(Grid(lengths, batch_sizes_for(limits, None)), limits)
    lines = file_lines(buckets, limits)
    prompts, decodes = read_file(lines)

    assert decodes == buckets
    assert decodes[-1] == (limits.sequences, limits.most_blocks(limits.sequences))
    longest = limits.blocks(limits.model_length)
    assert all(size <= blocks <= size * longest for size, blocks in decodes)
    assert len(prompts) == prompt_graphs(limits)
    largest = (1, min(limits.budget, limits.model_length), limits.blocks(limits.model_length - 1))
    assert largest in prompts
    assert tuple(map(max, zip(*prompts, strict=True))) == largest
    assert stated_limits(lines) == Limits(*list(vars(limits).values())[:4])


def test_a_block_of_one_token_makes_no_prompt_look_like_a_decode():
    assert read_file(file_lines([(1, 64)], Limits(64, 1, 64, block_size=1)))[1] == [(1, 64)]
