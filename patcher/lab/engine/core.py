"""vLLM's real scheduler and KV cache, stepped by hand. Call `activate` before importing this."""

from collections import deque
from dataclasses import dataclass
from time import thread_time
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import CompilationConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.sampling_params import SamplingParams
from vllm.v1 import request as vllm_request
from vllm.v1.engine import core as engine_core
from vllm.v1.request import Request

from patcher.lab.engine.drafter import Drafter, drafter_arguments, turn_into_mtp
from patcher.lab.engine.executor import SAMPLED_TOKEN, NoModelExecutor, model_output
from patcher.lab.engine.shape import ModelShape, model_folder

if TYPE_CHECKING:
    from patcher.lab.engine.host_link import HostLink

# Freezing suits a server's one engine. Here it would be slow, and keep every engine alive.
engine_core.freeze_gc_heap = lambda: None
# vLLM inspects a model class in a child process to keep CUDA out of its own. That takes 15 s.
registry._run_in_subprocess = lambda function: function()
# Where a release keeps prompts in arrays, making one from a list is a tenth of a stock run.
ONE_TOKEN = getattr(vllm_request, "TokenBuffer", list)([0])
_PREFILL_GRAPHS = "max_prefill_cudagraph_capture_tokens"


@dataclass(slots=True)
class Batch:
    """A scheduled step. `context` and `samples` follow the order of `tokens`."""

    output: Any
    tokens: dict[str, int]
    context: list[int]
    samples: list[bool]
    total: int = 0
    scheduling_s: float = 0.0  # The CPU time that `schedule()` took.
    image_tokens: int = 0  # What the encoder computes in this step.
    link: "HostLink | None" = None
    transfers: Any = None  # What the workers say of the host tier's copies when the step ends.


def build_config(shape: ModelShape, **engine_args: Any) -> Any:
    defaults = {
        "model": str(model_folder()),
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "distributed_executor_backend": NoModelExecutor,
        "max_model_len": shape.max_model_len,
        "block_size": shape.block_size,
        "num_gpu_blocks_override": shape.kv_blocks,
    }
    defaults |= drafter_arguments(shape, engine_args.get("async_scheduling") is not False)
    config = EngineArgs(**defaults | engine_args).create_engine_config()
    if shape.draft_tokens and "mtp" in shape.draft_method:
        turn_into_mtp(shape, config.speculative_config)
    if shape.hybrid:
        # vLLM would set these from a real hybrid model's config.json.
        config.cache_config.mamba_block_size = shape.block_size
        if hasattr(config.cache_config, "mamba_cache_mode"):
            config.cache_config.mamba_cache_mode = "align"
    return config


def graph_arguments(coarse: bool = False) -> dict[str, Any]:
    """Engine arguments under which vLLM chooses CUDA graphs. `coarse` asks for Blackwell's."""
    compilation = (
        {_PREFILL_GRAPHS: 8192} if coarse and hasattr(CompilationConfig, _PREFILL_GRAPHS) else {}
    )
    return {"enforce_eager": False, "compilation_config": compilation}


def lock_step_arguments(ranks: int) -> dict[str, Any]:
    """Engine arguments for one of several data-parallel ranks of an MoE model."""
    if ranks == 1:
        return {}
    return {"data_parallel_size": ranks, "hf_overrides": {"num_local_experts": 8}}


class Engine:
    def __init__(
        self,
        shape: ModelShape,
        config: Any,
        collect_stats: bool = False,
        kv_bytes_per_token: int = 131_072,
        host_link_gb_per_s: float = 25.0,
    ) -> None:
        """The last two matter only to the host tier, whose copies need a `Clock` to end."""
        self.link: HostLink | None = None
        model: dict[str, Any] = {"shape": shape}
        if config.cache_config.kv_offloading_size:
            from patcher.lab.engine import host_link

            block_gb = shape.block_size * kv_bytes_per_token / 1e9
            self.link = host_link.HostLink(block_gb / host_link_gb_per_s)
            model["kv_bytes_per_token"] = kv_bytes_per_token
        executor = type("Executor", (NoModelExecutor,), model)
        self._core = engine_core.EngineCore(config, executor, collect_stats)
        self.scheduler = self._core.scheduler
        self.guard = getattr(self.scheduler, "prefill_guard", None)
        if self.guard:
            # A fallback would hide a bug, and pass stock's times off as the policy's.
            self.guard.faults.is_strict = True
            if self.guard.faults:
                raise RuntimeError("the policy or the recorder failed to start; the log says why")
        # Above 1 under async scheduling and pipeline parallelism.
        self.max_in_flight: int = config.max_concurrent_batches
        self.in_flight: deque[Batch] = deque()
        self._drafter = Drafter(shape, self.scheduler) if shape.draft_tokens else None
        self._pools = config.model_config.runner_type == "pooling"

    @property
    def policy(self) -> Any:
        guarded = getattr(self.scheduler, "prefill_policy", None)
        return guarded and guarded.policy

    def add(self, request_id: str, prompt: list[int], max_tokens: int, **fields: Any) -> Any:
        """`fields` are those of vLLM's `Request`, or `extra_args` and `prompt_logprobs`."""
        sampling = {name: fields.pop(name, None) for name in ("extra_args", "prompt_logprobs")}
        if "sampling_params" not in fields:
            fields["sampling_params"] = SamplingParams(
                max_tokens=max_tokens, ignore_eos=True, **sampling
            )
        fields.setdefault("pooling_params", None)
        fields.setdefault("block_hasher", self._core.request_block_hasher)
        request = Request(request_id, prompt, **fields)
        self.scheduler.add_request(request)
        return request

    def schedule(self, throttle_prefills: bool = False) -> Batch:
        began_s = thread_time()
        output = self.scheduler.schedule(throttle_prefills)
        scheduling_s = thread_time() - began_s
        tokens = output.num_scheduled_tokens
        requests = [self.scheduler.requests[request_id] for request_id in tokens]
        context = [r.num_computed_tokens - tokens[r.request_id] for r in requests]
        batch = Batch(output, tokens, context, [not r.is_prefill_chunk for r in requests])
        batch.total, batch.link = output.total_num_scheduled_tokens, self.link
        batch.scheduling_s = scheduling_s
        for name, inputs in output.scheduled_encoder_inputs.items():
            features = self.scheduler.requests[name].mm_features
            batch.image_tokens += sum(features[index].mm_position.length for index in inputs)
        self.in_flight.append(batch)
        return batch

    def finish_oldest(self, **output_fields: Any) -> list[Any]:
        """Completes the oldest step in flight, and returns vLLM's output for each request."""
        batch = self.in_flight.popleft()
        if batch.transfers:
            output_fields["kv_connector_output"] = batch.transfers
        if self._pools:
            output_fields["pooler_output"] = [torch.ones(1) if s else None for s in batch.samples]
        sampled = [[SAMPLED_TOKEN] if s and not self._pools else [] for s in batch.samples]
        if self._drafter:
            self._drafter.accept(batch.output, sampled)
        result = model_output(list(batch.tokens), sampled, **output_fields)
        by_client = self.scheduler.update_from_output(batch.output, result)
        if self._drafter:
            self._drafter.propose()
        return [output for outputs in by_client.values() for output in outputs.outputs]
