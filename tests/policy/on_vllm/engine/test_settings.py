"""The flags, the start-up log, and how a profile yields to the model."""

import copy
import math
import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm import envs
from vllm._prefill.config import Config
from vllm._prefill.engine.live import LiveProfile, Rejected
from vllm._prefill.engine.settings import check_supported, yield_to_model
from vllm.engine import arg_utils
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.core.sched.scheduler import Scheduler

from patcher.lab.engine.core import Engine, build_config
from patcher.serve.knobs.resolve import resolve
from tests.policy.on_vllm.harness import DENSE, Server, adaptive, slots

PROFILE = {
    **slots(2, 2, 24576),
    "prefill_profile_knobs": "max_num_batched_tokens,max_num_partial_prefills,"
    "max_long_partial_prefills,long_prefill_token_threshold",
}
DEFAULT = {"prefill_policy": "adaptive", "prefill_profile_knobs": "prefill_policy"}
TENANTS = {"prefill_policy": "adaptive", "tenant_header": "X-Tenant"}


class Unreviewed(Scheduler):
    pass


def test_the_command_line_takes_and_describes_the_flags(monkeypatch):
    monkeypatch.setattr(arg_utils, "NEEDS_HELP", True)
    arg_utils._compute_kwargs.cache_clear()
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    line = "--max-num-partial-prefills 3 --max_long_partial_prefills=2 --target-itl-ms 7.5"
    arguments = EngineArgs.from_cli_args(parser.parse_args(line.split()))
    assert (arguments.max_num_partial_prefills, arguments.max_long_partial_prefills) == (3, 2)
    assert arguments.target_itl_ms == 7.5
    helps = {action.dest: action.help for action in parser._actions}
    assert "share the rest of the token budget" in helps["max_num_partial_prefills"]
    assert "let short prompts pass" in helps["max_long_partial_prefills"]
    assert "4 percent of the model length" in helps["long_prefill_token_threshold"]


def test_the_log_states_the_values_in_force(log):
    Server(**slots(2, 2, 24576))
    assert (
        "policy=slots max_num_batched_tokens=4096 max_num_seqs=48 max_num_partial_prefills=2 "
        "max_long_partial_prefills=2 long_prefill_token_threshold=24576"
    ) in log.text
    assert "never caps a chunk. It does nothing until" in log.text


def test_the_flags_default_to_stock(log):
    assert Server().scheduler.prefill_policy is None
    assert "policy=stock" in log.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (slots(2, 3), "cannot exceed"),
        ({"prefill_policy": "adaptive", "target_itl_ms": 0}, "itl-ms must be a number above 0"),
        ({"prefill_policy": "adaptive", "max_cold_wait_s": math.inf}, "wait-s must be a number"),
        ({"target_itl_ms": 50}, "needs the adaptive policy"),
        ({**adaptive(), **slots(2)}, "is for the slots policy"),
        ({**adaptive(), "distributed_executor_backend": "external_launcher"}, "own clock"),
        ({"tenant_header": "x-tenant"}, "needs the adaptive policy"),
        ({**adaptive(), "tenant_header": "x tenant"}, "must be the name of an HTTP header"),
        ({**adaptive(), "tenant_weights": "a=3"}, "set --tenant-header"),
        ({**TENANTS, "tenant_weights": "a=3,a=1"}, "name a only once"),
        ({**adaptive(), "prefill_trial_minutes": 5}, "needs a folder to record in"),
        ({**adaptive(), "prefill_trial_minutes": -5}, "trial-minutes must be a number above 0"),
        ({"prefill_trial_minutes": 5, "record_trace": "traces"}, "needs a policy to try"),
        (slots(2, 2, 200_000), "model length"),
        ({**slots(2), "enable_chunked_prefill": False}, "chunked prefill is off"),
        ({**slots(2), "scheduler_cls": Unreviewed}, "Unreviewed may assume stock's chunks"),
    ],
)
def test_an_explicit_setting_that_cannot_work_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_config(DENSE, **arguments)


def test_a_profile_threshold_is_clamped_to_the_model_length(log):
    server = Server(replace(DENSE, max_model_len=8192), **PROFILE)
    assert Config.of(server.scheduler).long_prefill_token_threshold == 8192
    assert "long_prefill_token_threshold=24576 becomes 8192" in log.text


def test_a_profile_yields_to_a_model_that_cannot_be_chunked(log):
    server = Server(replace(DENSE, max_model_len=8192), **PROFILE, enable_chunked_prefill=False)
    server.submit("a", 8000)
    assert server.step() == {"a": 8000}
    assert "max_num_batched_tokens=4096 becomes 8192" in log.text
    assert "slots policy falls back to stock: chunked prefill is off" in log.text


def test_a_profile_budget_rises_to_an_image_that_cannot_be_split():
    arguments = EngineArgs(
        max_num_batched_tokens=4096,
        enable_chunked_prefill=True,
        disable_chunked_mm_input=True,
        **PROFILE,
    )
    model = mock.Mock(max_model_len=32768, is_multimodal_model=True)
    with mock.patch.object(EngineArgs, "_get_min_mm_batched_tokens", return_value=(9000, "image")):
        yield_to_model(arguments, model)
    assert arguments.max_num_batched_tokens == 9000


def test_a_profile_falls_back_to_stock_under_an_unreviewed_scheduler(log):
    server = Server(**PROFILE, scheduler_cls=Unreviewed)
    assert server.policy is None
    assert server.scheduler.scheduler_config.long_prefill_token_threshold == 0
    assert "may assume stock's chunks" in log.text


def test_the_policy_reads_the_tenants_header_and_weights(log):
    config = Config.of(Server(**TENANTS, tenant_weights="a=3, A=0.5").scheduler)
    assert (config.tenant_header, config.tenant_weights) == ("x-tenant", {"a": 3, "A": 0.5})
    assert "tenant_header=x-tenant tenant_weights=a=3,A=0.5" in log.text


def test_tenants_are_refused_under_the_rust_front_end(monkeypatch):
    config = build_config(DENSE, **TENANTS)
    monkeypatch.setitem(vars(envs), "VLLM_USE_RUST_FRONTEND", True)
    with pytest.raises(ValueError, match=r"TENANT_HEADER.* cannot work with vLLM's Rust front end"):
        check_supported(config)


@pytest.mark.parametrize("profile", ["adaptive", "agents"])
def test_a_profile_starts_in_a_cache_that_only_just_holds_stocks_windows(profile):
    def start(**knobs):
        config = build_config(shape, async_scheduling=True, **knobs)
        return Engine(shape, config).scheduler.scheduler_config

    # Each of the five window groups reserves room for the window and the steps in flight.
    shape = replace(DENSE, max_model_len=32768, window=1024, window_groups=5, kv_tokens=60_000)
    ours, stock = start(**resolve({}, {}, profile).values()), start()
    with pytest.raises(ValueError, match="KV cache"):
        start(max_num_batched_tokens=16384)
    assert (ours.max_num_batched_tokens, ours.max_num_seqs) == (2048, stock.max_num_seqs)


def test_adaptive_is_complete_by_itself(log):
    config = Config.of(Server(prefill_policy="adaptive").scheduler)
    assert (config.policy, config.target_itl_ms) == ("adaptive", 0)
    assert "policy=adaptive" in log.text
    assert "target_itl_ms" not in log.text


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"distributed_executor_backend": "external_launcher"}, "own clock"),
        ({"enable_chunked_prefill": False}, "chunked prefill is off"),
        ({"scheduler_cls": Unreviewed}, "may assume stock's chunks"),
        ({"cache_aware_admission_window": 8}, "also decides who is admitted"),
    ],
)
def test_the_default_falls_back_where_the_users_own_is_refused(arguments, why, log):
    if not all(hasattr(EngineArgs, name) for name in arguments):
        pytest.skip("this release does not have the flag")
    config = build_config(DENSE, **DEFAULT, **arguments).scheduler_config
    stock = build_config(DENSE, **arguments).scheduler_config
    assert vars(config) == vars(stock) | {"prefill_profile_knobs": "prefill_policy"}
    assert re.search(f"adaptive policy falls back to stock: .*{why}", log.text)
    with pytest.raises(ValueError, match=f"{why}.* Leave --prefill-policy unset"):
        build_config(DENSE, prefill_policy="adaptive", **arguments)
    with pytest.raises(ValueError, match=f"{why}.* Leave --target-itl-ms unset"):
        build_config(DENSE, **DEFAULT, target_itl_ms=50, **arguments)


@pytest.mark.parametrize(
    ("facts", "why"),
    [
        ({"is_diffusion": True}, "diffusion models"),
        ({"architectures": ["DeepseekV41ForCausalLM"]}, "bounded replay"),
    ],
)
def test_the_default_falls_back_on_a_model_that_it_cannot_serve(facts, why, log):
    config = build_config(DENSE, **DEFAULT)
    others = {
        "model_config": SimpleNamespace(**{"is_diffusion": False} | facts),
        "cache_config": SimpleNamespace(swa_bounded_replay=True),
    }
    check_supported(SimpleNamespace(**vars(config) | others))
    assert config.scheduler_config.prefill_policy != "adaptive"
    assert why in log.text


def test_the_default_falls_back_where_vllm_itself_turns_chunks_off(log):
    config = build_config(DENSE, **DEFAULT, max_num_batched_tokens=DENSE.max_model_len)
    config.scheduler_config.__post_init__(DENSE.max_model_len, True)  # An encoder-decoder.
    assert "falls back to stock: chunked prefill is off" in log.text


def test_stocks_adaptive_threshold_keeps_its_cap_under_a_profile():
    if not hasattr(EngineArgs, "long_prefill_token_threshold_adaptive"):
        pytest.skip("this release does not have the flag")
    flag = {"long_prefill_token_threshold_adaptive": True}
    from_profile = "max_num_partial_prefills,max_long_partial_prefills"
    config = build_config(DENSE, **slots(2, 2, 512), **flag, prefill_profile_knobs=from_profile)
    knobs = config.scheduler_config
    assert (knobs.max_num_partial_prefills, knobs.long_prefill_token_threshold) == (1, 512)
    with pytest.raises(ValueError, match="threshold-adaptive also sizes"):
        build_config(DENSE, **slots(2, 2, 512), **flag)
    assert build_config(DENSE, **DEFAULT, **flag).scheduler_config.prefill_policy == "adaptive"


def test_a_live_profile_runs_adaptive_with_no_target(tmp_path):
    (path := tmp_path / "live.yaml").write_text("prefill_policy: adaptive\n")
    config = Config.of(Server(**slots(2), prefill_live_profile=str(path)).scheduler)
    assert (config.policy, config.target_itl_ms) == ("adaptive", 0)


def test_a_live_profiles_policy_is_refused_where_the_default_fell_back(tmp_path):
    (path := tmp_path / "live.yaml").write_text("prefill_policy: adaptive\n")
    scheduler = Server(**DEFAULT, scheduler_cls=Unreviewed).scheduler
    with pytest.raises(Rejected, match="cannot be used: the adaptive policy cannot run here"):
        LiveProfile(path, scheduler).apply()


def test_the_cache_aware_window_and_deepseek_replay_are_refused(release):
    if release < (0, 35):
        pytest.skip("this release does not have both")
    with pytest.raises(ValueError, match="cache-aware-admission-window"):
        build_config(DENSE, **slots(2), cache_aware_admission_window=8)

    def as_deepseek(config):
        config.model_config.model_arch_config.architectures = ["DeepseekV41ForCausalLM"]

    with pytest.raises(ValueError, match="bounded replay"):
        Server(**slots(2), adjust=as_deepseek)


def test_validating_a_config_again_keeps_the_threshold():
    config = copy.copy(build_config(DENSE, **slots(2, 1, 777)).scheduler_config)
    config.__post_init__(DENSE.max_model_len, False)
    assert (config.long_prompt_tokens, config.long_prefill_token_threshold) == (777, 0)


def test_the_knobs_do_not_change_the_compile_cache_key():
    def key(**arguments):
        config = build_config(DENSE, max_num_batched_tokens=4096, **arguments).scheduler_config
        return getattr(config, "compile_factors", None) or config.compute_hash

    assert key()() == key(**PROFILE)()


def test_the_api_key_stays_out_of_the_compile_cache():
    assert "VLLM_API_KEY" not in envs.compile_factors()


@pytest.mark.parametrize(
    ("knobs", "named"),
    [
        ({"shed_late": True, "target_ttft_ms": 900}, r"--shed-late \(SHED_LATE\)"),
        ({"min_target_itl_ms": 5}, "--min-target-itl-ms"),
        ({"min_target_ttft_ms": 5}, "--min-target-ttft-ms"),
    ],
)
def test_a_knob_that_the_rust_front_end_would_ignore_is_refused(knobs, named, monkeypatch, log):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    monkeypatch.setenv("VLLM_RUST_FRONTEND_PATH", "vllm-rs")
    envs.disable_envs_cache()
    with pytest.raises(ValueError, match=f"{named}.* VLLM_USE_RUST_FRONTEND=0"):
        build_config(DENSE, **adaptive(), **knobs)
    build_config(DENSE, **adaptive(), target_ttft_ms=900)
    assert "Rust front end reads no target headers" in log.text


def test_a_configuration_that_has_drifted_stops_no_server_under_a_profile(log):
    config = build_config(DENSE, prefill_policy="adaptive", prefill_profile_knobs="prefill_policy")
    config.model_config = object()
    check_supported(config)
    assert "falls back to stock: this release's configuration is not as expected" in log.text
