import json
import random

import pytest

from patcher.cli.main import main
from patcher.lab.workload import load_trace
from patcher.lab.workload.working_set import find_working_set
from tests.workload.samples import jsonl, load, mooncake


def test_conversations_that_take_turns_need_room_for_all(tmp_path):
    rows = [mooncake(row, 512, [row % 10], output=8) for row in range(40)]
    trace = load(tmp_path, jsonl(*rows))
    fits, short = find_working_set(trace, 6000), find_working_set(trace, 5000)
    assert 10 * 512 < fits["tokens"] == short["tokens"] < 6000
    assert (fits["hit_share"], fits["prefill_multiple"], fits["thrashes"]) == (0.75, 1, False)
    assert (short["hit_share"], short["prefill_multiple"], short["thrashes"]) == (0, 4, True)


@pytest.mark.parametrize("blocks", [20, 60, 150])
def test_hits_are_those_of_a_cache_that_is_played_block_by_block(tmp_path, blocks):
    rng, rows, cache, hits = random.Random(blocks), [], [], 0
    histories = [[0] for _ in range(8)]
    for row in range(200):
        ids = rng.choice(histories)
        ids.append(row + 1)
        rows.append(mooncake(row, 512 * len(ids), list(ids), output=1))
        hits += sum(block in cache for block in ids)
        cache = [*ids, *(block for block in cache if block not in ids)][:blocks]
    found = find_working_set(load(tmp_path, jsonl(*rows)), 512 * blocks + 511)
    played = hits / sum(len(row["hash_ids"]) for row in rows)
    # A history that has lost its end counts as lost whole.
    assert played - 0.1 < found["hit_share"] <= played + 1e-6


def test_nothing_to_keep():
    assert find_working_set(load_trace("mixed"), 1000) is None


@pytest.mark.parametrize(("agents", "thrashes"), [("8", False), ("32", True)])
def test_the_command_says_how_many_agents_will_thrash(capsys, agents, thrashes):
    assert main(["trace", "agents", "--concurrency", agents, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["working_set"]["thrashes"] == thrashes
    assert any("will thrash" in sentence for sentence in found["findings"]) == thrashes
    assert found["sessions"]["count"] == 256
