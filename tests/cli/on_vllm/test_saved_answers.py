"""What `plan` and `tune` save passes vLLM's own parser and checks, as the server modelled."""

import json
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from patcher.cli.main import main
from patcher.lab.engine.executor import NoModelExecutor
from patcher.lab.engine.shape import model_folder
from patcher.lab.results import Targets
from patcher.lab.sim.cost import REFERENCE
from patcher.lab.sim.pool import SettingRefused
from patcher.lab.sim.run import Simulation
from patcher.lab.sim.tuning.space import families
from patcher.lab.sim.tuning.trials import Problem
from patcher.lab.workload import load_trace
from patcher.serve.knobs.env_file import EnvFile
from patcher.serve.knobs.saving import save_knobs
from patcher.serve.knobs.vllm_flags import NO_SWITCH
from patcher.serve.launch.plan import plan_launch
from tests.policy.on_vllm.engine.test_live import (
    ROOMY,
    in_force,
    live,  # noqa: F401
)
from tests.policy.on_vllm.harness import adaptive

PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())
PLAIN = {"max_position_embeddings": 4096, "rope_theta": 123456.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 3000}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}


def run_here(job):
    future = Future()
    try:
        future.set_result(Simulation(job).run())
    except ValueError as refusal:
        future.set_exception(SettingRefused(refusal))
    return future


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()

    def write(values):
        tiny = json.loads((model_folder() / "config.json").read_text())
        Path("model/config.json").write_text(json.dumps(tiny | values))

    return write


@pytest.fixture
def plan(model, monkeypatch, pytestconfig):
    here = nullcontext(SimpleNamespace(submit=run_here))
    monkeypatch.setattr("patcher.cli.plan.Simulator", lambda _: here)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    Path("trace.jsonl").write_text('{"timestamp": 0, "input_length": 3000, "output_length": 2}')
    question = "plan trace.jsonl --model-config model --gpu h100 --kv-tokens 16000 --ttft-ms 900"
    release = pytestconfig.getoption("--vllm")
    return lambda flags: main(f"{question} --vllm {release} --force {flags}".split())


def started(words):
    arguments = EngineArgs.from_cli_args(PARSER.parse_args(["--model", "model", *words]))
    arguments.skip_tokenizer_init = arguments.enforce_eager = True
    arguments.distributed_executor_backend = NoModelExecutor
    return arguments.create_engine_config()


def started_by(variables):
    return started(plan_launch([], variables).command[2:])


@pytest.mark.parametrize("rope", [{}, {"rope_scaling": YARN}], ids=["plain", "yarn"])
def test_a_longer_context_and_an_fp8_cache(plan, model, rope):
    model(PLAIN | rope)
    flags = "--tensor-parallel-size 2 --max-model-len 12000 --kv-cache-dtype fp8"
    flags += " --gpu-memory-utilization 0.7 --no-async-scheduling --scheduling-policy priority"
    Path(".env").write_text("EXTRA_ARGS=--max-model-len 100 --seed 7\nDATA_PARALLEL_SIZE=4\n")
    assert plan(f"{flags} -o .env") == plan(f"{flags} -o values.yaml --kubernetes args") == 0
    in_compose = started_by(EnvFile(Path(".env")).variables())
    for config in (in_compose, started(yaml.safe_load(Path("values.yaml").read_text())["args"])):
        cache, parallel, model = config.cache_config, config.parallel_config, config.model_config
        scaling = model.hf_config.rope_parameters
        assert (model.max_model_len, cache.cache_dtype) == (12000, "fp8")
        assert scaling["factor"] * scaling["original_max_position_embeddings"] >= 12000
        assert (scaling["rope_type"], scaling["rope_theta"]) == ("yarn", 123456)
        assert (parallel.tensor_parallel_size, parallel.data_parallel_size) == (2, 1)
        scheduler = config.scheduler_config
        assert (scheduler.async_scheduling, scheduler.policy) == (False, "priority")
    assert in_compose.model_config.seed == 7

    assert plan("--tensor-parallel-size 1 -o .env") == 0
    again = started_by(EnvFile(Path(".env")).variables())
    assert again.model_config.hf_overrides in (None, {})
    assert again.cache_config.cache_dtype == "auto"


def test_the_length_alone_would_not_start(model):
    model(PLAIN)
    with pytest.raises(ValueError, match="greater than the derived"):
        started(["--max-model-len", "12000"])


def test_ranks_share_their_experts(plan, model):
    model(PLAIN | EXPERTS)
    Path("trace.jsonl").write_text('{"timestamp": 0, "input_length": 30, "output_length": 2}')
    assert plan("--data-parallel-size 2 -o values.yaml --kubernetes env") == 0
    saved = yaml.safe_load(Path("values.yaml").read_text())["env"]
    parallel = started_by({each["name"]: each["value"] for each in saved}).parallel_config
    assert (parallel.data_parallel_size, parallel.enable_expert_parallel) == (2, True)


def test_every_flag_that_tune_tries_on_this_release(model, pytestconfig):
    model(PLAIN | EXPERTS)
    release = pytestconfig.getoption("--vllm")
    trace = load_trace("trace-round1")
    problem = Problem(trace, REFERENCE, Targets(1), "share", 0.9, {}, ranks=2, vllm=release)
    stock = families(problem)[0]
    candidate = stock.candidate(stock.seeds()[0])
    Path(".env").write_text("DATA_PARALLEL_SIZE=2\n")
    save_knobs(Path(".env"), candidate.knobs, overwrite=True, flags=candidate.flags)
    config = started_by(EnvFile(Path(".env")).variables()).scheduler_config
    assert {name: getattr(config, name) for name in candidate.flags} == candidate.flags
    assert {name for name in NO_SWITCH if hasattr(config, name)} == candidate.flags.keys()


def test_a_tuned_profile_takes_over_a_running_adaptive_server(live):  # noqa: F811
    server = live(**adaptive())
    limits = server.scheduler.scheduler_config
    defaults = {"default_budget": 4096, "default_sequences": limits.max_num_seqs}
    machine = replace(REFERENCE, shape=ROOMY, **defaults)
    problem = Problem(load_trace("mixed"), machine, Targets(1000, 50), "share", 0.9, {})
    for family in families(problem):
        tops = tuple(len(ladder) - 1 for ladder in family.ladders.values())
        for position in (*family.seeds(), (0,) * len(tops), tops):
            knobs = family.candidate(position).knobs
            save_knobs(server.path, knobs, overwrite=True)
            server.change(server.path.read_bytes())
            server.step()
            assert in_force(server) == family.policy
            budget = knobs.get("max_num_batched_tokens", 4096)
            assert server.scheduler.max_num_scheduled_tokens == budget
