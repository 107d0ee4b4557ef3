from patcher.lab.gaudi.padding import Padding, measure_padding
from patcher.serve.gaudi.plugin import exponential_default, find_bucket, single_range
from patcher.serve.gaudi.shapes import Limits, by_batch_size
from tests.gaudi.helpers import SERVER

BUCKETS = [(1, 4), (1, 8), (8, 8), (8, 64)]


def test_a_batch_moves_to_a_larger_batch_size_only_when_it_must():
    rows = by_batch_size(BUCKETS)
    found = [
        find_bucket(rows, shape) for shape in [(1, 4), (1, 5), (1, 9), (2, 2), (8, 65), (9, 9)]
    ]
    assert found == [(1, 4), (1, 8), (8, 64), (8, 8), None, None]


def test_padding_is_weighted_by_steps_and_counts_misses_apart():
    padding = measure_padding(BUCKETS, {(1, 4): 2, (2, 16): 1, (9, 9): 1})
    assert padding == Padding(blocks=48 / 24, batch=6 / 4, worst_blocks=3, unwarmed=1 / 4)
    assert measure_padding(BUCKETS, {(9, 9): 1}) == Padding(None, None, None, 1)


def test_the_default_shares_one_geometric_range_among_batch_sizes():
    buckets = exponential_default(SERVER, kv_blocks=3282)
    # These are what the plugin's own code makes for this server.
    assert len(buckets) == 73
    rows = by_batch_size(buckets)
    assert list(rows) == [1, 2, 4, 8, 12, 22, 40, 72, 128]
    assert (rows[1], rows[2], rows[128][-1]) == ([1, 128], [128, 256], 3 * 3282)


def test_a_single_range_doubles_up_to_its_step():
    assert by_batch_size(single_range([1, 32], 4, 64, 200, Limits(8192, 32, 2048))) == {
        1: [4, 8, 16, 32, 64],
        32: [32, 64, 128, 192],
    }
