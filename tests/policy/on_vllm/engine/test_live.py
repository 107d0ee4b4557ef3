"""A live profile changes the knobs between steps, or changes nothing."""

import queue
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from vllm._prefill.engine.live_file import LiveFile
from vllm.v1.engine.core import EngineCoreProc

from patcher.lab.engine.core import build_config
from tests.policy.on_vllm.adaptive.test_adaptive import ROOMY
from tests.policy.on_vllm.features.test_classes import typical_step_ms
from tests.policy.on_vllm.harness import DENSE, Server, adaptive, slots


@pytest.fixture
def live(tmp_path, monkeypatch):
    path = tmp_path / "live.yaml"

    def start(text="format: 1\n", is_watched=False, **arguments):
        if not is_watched:  # `change` polls, and the thread's read between two would undo them
            monkeypatch.setattr(LiveFile, "watch", lambda *_: None)
        path.write_text(text)
        server = Server(ROOMY, 4096, prefill_live_profile=str(path), **arguments)

        def change(content):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
            for _ in range(2):
                server.scheduler.prefill_guard.control.live.file.poll()

        server.change, server.path = change, path
        return server

    return start


def in_force(server):
    policy = server.policy
    return policy.planner.config.policy if policy else "stock"


def test_it_overrides_the_start_up_knobs_and_a_removed_key_restores_them(live, mode):
    server = live("target_itl_ms: 30\n", **adaptive(), **mode)
    server.submit("chat", 100, output=100_000)
    assert typical_step_ms(server) == pytest.approx(29.4, rel=0.03)
    server.change("Target-ITL-ms: 70\n".lower())
    assert typical_step_ms(server) == pytest.approx(68.6, rel=0.03)
    server.change("format: 1\n")
    assert typical_step_ms(server) == pytest.approx(49, rel=0.03)


def test_every_policy_follows_every_other_under_load_and_no_request_is_lost(live, log, mode):
    server = live(**mode)
    profiles = {
        "adaptive": "target_itl_ms: 50\nmax_cold_wait_s: 5\n",
        "slots": "max_num_partial_prefills: 3\nmax_long_partial_prefills: 2\n",
        "stock": "prefill_policy: slots\n",
    }
    for name in ("adaptive", "slots", "stock", "slots", "adaptive", "stock"):
        for length in (20_000, 9000, 300, 5000):
            server.submit(str(len(server.requests)), length, output=20)
        server.change(profiles[name])
        decoding = [r.request_id for r in server.scheduler.running if not r.is_prefill_chunk]
        tokens = server.step()
        assert all(n in tokens for n in decoding if server.generated[n] < 18)
        for _ in range(3):
            server.step()
        assert in_force(server) == name
    server.run()
    assert [server.generated[name] for name in server.requests] == [20] * 24
    assert server.free_blocks() == ROOMY.kv_blocks - 1
    assert log.text.count("vllm-prefill: policy=") == 7


def test_a_lower_budget_and_stocks_threshold_apply(live):
    server = live(**slots(2, 2, 9000))
    for name in "abc":
        server.submit(name, 60_000)
    server.change("max_num_batched_tokens: 1K\n")
    assert server.step() == {"a": 512, "b": 512}
    server.change("max_num_partial_prefills: 1\n")
    assert server.step() == {"a": 4096}
    server.change("max_num_partial_prefills: 1\nlong_prefill_token_threshold: 100\n")
    assert server.step() == {"a": 100, "b": 100, "c": 100}


def test_a_target_from_start_up_can_be_taken_back(live):
    server = live(**adaptive(), target_ttft_ms=900)
    server.change("target_itl_ms: off\ntarget_ttft_ms: 0\n")
    server.step()
    config = server.policy.planner.config
    assert (config.policy, config.target_itl_ms, config.target_ttft_ms) == ("adaptive", 0, 0)


@pytest.mark.parametrize("knobs", [{}, adaptive()], ids=["stock", "adaptive"])
@pytest.mark.parametrize("text", ["max_num_seqs: 4\n", "max_num_batched_tokens: 4\n"])
def test_a_lower_sequence_count_is_reached_as_requests_end(live, knobs, text, mode):
    server = live(**knobs, **mode)
    for number in range(12):
        server.submit(str(number), 8, output=10 + 3 * number)
    for _ in range(4):
        server.step()
    for number in range(12, 24):
        server.submit(str(number), 8, output=10)
    server.change(text)
    running = [len(server.scheduler.running)]
    while server.scheduler.has_unfinished_requests():
        server.step()
        running.append(len(server.scheduler.running))
        assert running[-1] <= max(4, running[-2])
    assert (running[0], len(server.finished), server.preemptions()) == (12, 24, 0)
    server.change("format: 1\n")
    for number in range(24, 36):
        server.submit(str(number), 8, output=10)
    assert max(map(len, server.run())) == 12


def test_every_shipped_profile_can_go_live(live):
    server, paths = live(seqs=256), list((Path(__file__).parents[4] / "configs").glob("*.yaml"))
    for path in paths:
        server.change(path.read_text())
        server.step()
    assert server.guard.take_metrics()["live_changes/applied"] == len(paths) > 4


def test_tenants_weights_change_but_not_their_header(live):
    server = live(**adaptive(), tenant_header="X-Team", tenant_weights="a=3")
    server.change("tenant_header: x-team\ntenant_weights: a=1,b/c=2\n")
    server.step()
    assert server.policy.planner.config.tenant_weights == {"a": 1, "b/c": 2}
    server.change("tenant_header: off\n")
    server.step()
    assert server.guard.take_metrics()["live_changes/rejected"] == 1


def test_an_idle_engine_is_woken_and_reports_the_change(live):
    server = live(stats=True)
    core = SimpleNamespace(scheduler=server.scheduler, _idle_state_callbacks=[])
    core.input_queue, core.output_queue = queue.Queue(), queue.Queue()
    EngineCoreProc._notify_idle_state_callbacks(core)
    assert core.input_queue.empty() and core.output_queue.empty()
    server.change("target_itl_ms: 30\n")
    assert core.input_queue.get_nowait()[0].name == "WAKEUP"
    EngineCoreProc._notify_idle_state_callbacks(core)
    report = core.output_queue.get_nowait()[1].scheduler_stats.prefill_policy
    assert (report["live_changes/applied"], report["active/adaptive"]) == (1, 1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("target_itl_ms: 3", "half-written"),
        ("", "half-written"),
        ("target_itl_ms: [30\n", "not valid YAML"),
        (b"\xff\xd8\xff\n", "not valid YAML"),
        ("a: " + "[" * 20_000 + "\n", "not valid YAML"),
        ('target_itl_ms: "\\UFFFFFFFF"\n', "not valid YAML"),
        ('target_itl_ms: "\\U00110000"\n', "not valid YAML"),
        ("- 30\n", "`knob: value` lines"),
        ("target_itl_ms: fast\n", "sets target_itl_ms to 'fast'"),
        ("target_itl_ms: 30\ntarget_itl: 30\n", "unknown key 'target_itl'"),
        ("target_itl_ms: 30\nmax_num_seqs: 49\n", "max_num_seqs above 48, which needs a restart"),
        ("tenant_header: x-team\n", "tenant_header from unset, which needs a restart"),
        ("trial_minutes: 10\n", "needs a folder to record in"),
        ("max_num_batched_tokens: 8K\n", "above 4096, which needs a restart"),
        ("max_num_batched_tokens: 8\nmax_num_seqs: 20\n", "below 20"),
        ("shed_late: on\n", "set --target-ttft-ms"),
        ("format: 2\n", "sets format to '2'"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_is_logged_once_by_name_and_changes_nothing(live, log, content, cause):
    server = live(**adaptive())
    before = server.policy.planner.config
    server.change(content)
    server.submit("a", 100, output=3)
    server.run()
    assert server.policy.planner.config is before
    assert server.scheduler.scheduler_config.target_itl_ms == 50
    assert log.text.count(cause) == log.text.count(f"the live profile {server.path} ") == 1
    assert server.guard.take_metrics()["live_changes/rejected"] == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_alike(live, encoding):
    server = live()
    server.change("# live\r\ntarget_itl_ms: '30'\r\n".encode(encoding))
    server.step()
    assert server.policy.planner.config.target_itl_ms == 30


def test_a_swapped_link_is_noticed_without_being_asked(live, tmp_path):
    server = live(is_watched=True)
    (tmp_path / "new.yaml").write_text("target_itl_ms: 30\n")
    (tmp_path / "link").symlink_to(tmp_path / "new.yaml")
    (tmp_path / "link").replace(server.path)
    deadline = time.monotonic() + 60
    while in_force(server) != "adaptive":
        assert time.monotonic() < deadline
        time.sleep(0.1)
        server.step()


def test_it_is_refused_where_ranks_must_schedule_alike(tmp_path):
    with pytest.raises(ValueError, match="would not switch in the same step"):
        build_config(
            DENSE,
            prefill_live_profile="live.yaml",
            distributed_executor_backend="external_launcher",
        )


@pytest.mark.parametrize(
    "change", ["max_num_partial_prefills: 3\n", "max_num_partial_prefills: 1\n"]
)
@pytest.mark.parametrize(
    ("flag", "knobs"),
    [
        ("--tenant-header", {"tenant_header": "x-tenant"}),
        ("--shed-late", {"shed_late": True, "target_ttft_ms": 2000}),
    ],
)
def test_another_policy_cannot_drop_tenants_or_shedding(live, log, change, flag, knobs):
    server = live(**adaptive(), **knobs)
    server.change(change)
    server.step()
    assert in_force(server) == "adaptive"
    assert f"{flag} needs the adaptive policy" in log.text and "Nothing has changed" in log.text


def test_a_profile_that_turns_shedding_off_may_change_the_policy(live):
    server = live(**adaptive(), shed_late=True, target_ttft_ms=2000)
    server.change("max_num_partial_prefills: 1\nshed_late: off\n")
    server.step()
    assert in_force(server) == "stock"


def test_tenants_can_be_given_up_with_the_policy_and_come_back_with_it(live):
    server = live(prefill_policy="adaptive", tenant_header="x-tenant", tenant_weights="a=3")
    server.change("tenant_header: off\n")
    server.step()
    assert server.policy.planner.config.tenant_header == "x-tenant"
    server.change("tenant_header: off\nmax_num_partial_prefills: 1\n")
    server.step()
    assert server.policy is None
    server.change("prefill_policy: adaptive\n")
    server.step()
    assert server.policy.planner.config.tenant_weights == {"a": 3}
