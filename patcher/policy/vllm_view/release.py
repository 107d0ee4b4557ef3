"""What the policy reads of vLLM, and every way in which that differs between releases."""

import inspect
from collections.abc import Iterator, Sequence
from math import ceil
from typing import Any, Protocol


class Request(Protocol):
    request_id: str
    client_index: int
    status: Any
    stop_reason: Any
    priority: int
    arrival_time: float
    max_tokens: int
    num_prompt_tokens: int
    num_computed_tokens: int
    num_output_placeholders: int
    num_preemptions: int
    next_decode_eligible_step: int
    is_prefill_chunk: bool
    spec_token_ids: list[int]
    block_hashes: list[bytes]
    mm_features: list[Any]
    lora_request: Any
    sampling_params: Any
    structured_output_request: Any
    kv_transfer_params: dict[str, Any] | None
    # Ours: see `state_of`.
    prefill_state: Any

    @property
    def num_tokens(self) -> int: ...

    @property
    def num_tokens_with_spec(self) -> int: ...

    def is_finished(self) -> bool: ...

    def __hash__(self) -> int: ...


class Scheduler(Protocol):
    vllm_config: Any
    scheduler_config: Any
    cache_config: Any
    lora_config: Any
    kv_cache_manager: Any
    connector: Any
    waiting: Any
    _pause_state: Any
    running: list[Request]
    requests: dict[str, Request]
    finished_req_ids: set[str]
    finished_req_ids_dict: Any
    finished_recving_kv_req_ids: set[str]
    current_step: int
    block_size: int
    max_model_len: int
    max_num_scheduled_tokens: int
    num_sampled_tokens_per_step: int
    num_spec_tokens: int
    num_lookahead_tokens: int
    num_waiting_for_streaming_input: int
    need_mamba_block_aligned_split: bool
    # Ours.
    prefill_policy: Any

    def _is_blocked_waiting_status(self, status: Any) -> bool: ...

    def _preempt_request(self, request: Request, timestamp: float, **options: bool) -> None: ...

    def _request_remaining_blocks(self, request: Request) -> int: ...

    def _mamba_block_aligned_split(self, request: Request, tokens: int, hit: int, /) -> int: ...


def _either(owner: Any, newer: str, older: str) -> Any:
    return getattr(owner, newer if hasattr(owner, newer) else older)


def _sequence_limit(scheduler: Scheduler) -> str:
    newer = "max_num_active_reqs"
    return newer if hasattr(scheduler, newer) else "max_num_running_reqs"


def max_sequences(scheduler: Scheduler) -> int:
    return int(getattr(scheduler, _sequence_limit(scheduler)))


def limit_sequences(scheduler: Scheduler, count: int) -> None:
    """Newer releases stop admitting at it. Older ones fail if more are already running."""
    setattr(scheduler, _sequence_limit(scheduler), count)


class Release:
    """The release that a scheduler belongs to, as found in the scheduler itself."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        # How many tokens a speculative drafter reads past the end of a chunk.
        self.lookahead = int(_either(scheduler, "num_prefill_lookahead", "use_eagle"))
        # Hybrid models may take chunks only in multiples of this, to be deterministic.
        self.chunk_alignment: int = getattr(scheduler, "prefill_chunk_alignment", 1)
        # Those beside the policy's in which requests wait.
        self.other_queues: list[Any] = []
        # Older releases put whatever they skip here. Newer ones put it back in `waiting`.
        self.skipped_queue: Any = getattr(scheduler, "skipped_waiting", ())
        self.pipeline_stages: int = scheduler.vllm_config.parallel_config.pipeline_parallel_size
        self.pool: Any = scheduler.kv_cache_manager.block_pool
        self.hash_size: int = self.pool.hash_block_size
        coordinator = scheduler.kv_cache_manager.coordinator
        groups = coordinator.single_type_managers
        kinds = [type(group).__name__ for group in groups]
        self.attention_groups = [i for i, kind in enumerate(kinds) if "FullAttention" in kind]
        # Other groups reuse their blocks as a request grows.
        self._block_sizes: list[int] = [groups[i].block_size for i in self.attention_groups]
        self.blocks_per_token = sum(1 / size for size in self._block_sizes)
        self._state_groups = kinds.count("MambaManager")
        self.steps_in_flight: int = scheduler.vllm_config.max_concurrent_batches
        # Those that keep a recurrent state wherever a chunk ends. Newer releases do only if asked.
        self.groups_of_every_state: list[Any] = [
            group
            for group, kind in zip(groups, kinds, strict=True)
            if kind == "MambaManager" and coordinator.retention_interval is None
        ]
        # These workers forget the prompt logprobs of a prefill that sits a step out.
        self.loses_paused_logprobs = scheduler.vllm_config.device_config.device_type in (
            "hpu",
            "tpu",
        )
        self._takes_remote_prompts = takes_remote_prompts(scheduler)
        self._count_blocks = coordinator.get_num_blocks_to_allocate
        self._count_parameters = frozenset(inspect.signature(self._count_blocks).parameters)

    @property
    def max_sequences(self) -> int:
        return max_sequences(self._scheduler)

    def encoder_tokens(self, output: Any) -> int:
        requests = self._scheduler.requests
        inputs = output.scheduled_encoder_inputs.items()
        return sum(
            [requests[name].mm_features[i].mm_position.length for name, at in inputs for i in at]
        )

    def put_back(self, requests: list[Request]) -> None:
        self._scheduler.waiting.prepend_requests(requests)

    def state_blocks(self, chunks: int) -> int:
        """vLLM counts one recurrent state for a prompt. Each chunk in flight takes another."""
        return self._state_groups * min(self.steps_in_flight, max(1, chunks))

    def lift_prefill_hold(self) -> None:
        """For this rank's next step. vLLM decides afresh whenever the ranks meet."""
        if hold := getattr(self._scheduler, "prefill_hold", None):
            hold.hold = False

    def takes_new_requests(self) -> bool:
        """False while the engine drains, as for a weight update."""
        return bool(self._scheduler._pause_state.name == "UNPAUSED")

    def waiting_with_blocks(self) -> Iterator[Request]:
        """Requests whose KV is being loaded, or has been."""
        for queue in self.other_queues:
            for request in queue:
                if not has_blocks(request):
                    break  # a queue of loads that are yet to start
                yield request

    def is_remote(self, request: Request) -> bool:
        """Whether another server has computed the prompt, and its load is yet to start."""
        params = request.kv_transfer_params if self._takes_remote_prompts else None
        return bool(params and params.get("do_remote_prefill"))

    def remote_loads(self) -> list[Request]:
        """Those in progress on a decode node."""
        loads = self.waiting_with_blocks() if self._takes_remote_prompts else ()
        return [r for r in loads if r.kv_transfer_params and not self.is_ready(r)]

    def blocks_after_hit(self, request: Request, hit_blocks: Sequence[Any], hit: int) -> int:
        """Free blocks that the whole prompt takes, given its cache hit."""
        arguments = {
            "request_id": request.request_id,
            "num_tokens": request.num_tokens,
            "num_tokens_main_model": request.num_tokens,
            "new_computed_blocks": hit_blocks,
            "num_encoder_tokens": 0,
            "total_computed_tokens": hit,
            "num_local_computed_tokens": hit,
            "apply_admission_cap": True,
            "prefill_end": max(request.num_prompt_tokens, request.num_tokens - 1),
            "num_prompt_tokens": request.num_prompt_tokens,
        }
        taken = {name: arguments[name] for name in self._count_parameters & arguments.keys()}
        return int(self._count_blocks(**taken))

    def blocks_for_drafts(self, request: Request) -> int:
        """vLLM's count for a prompt leaves out the slots for drafts that its last chunk takes."""
        scheduler, end = self._scheduler, request.num_tokens
        with_drafts = min(end + scheduler.num_lookahead_tokens, scheduler.max_model_len)
        return sum([ceil(with_drafts / size) - ceil(end / size) for size in self._block_sizes])

    def is_ready(self, request: Request) -> bool:
        """Whether vLLM's waiting loop would let the request through, were it to look now."""
        if getattr(request, "num_stale_output_tokens", 0) and not getattr(
            request, "drop_stale_output", False
        ):
            return False
        if not self._scheduler._is_blocked_waiting_status(request.status):
            return True
        if request.status.name == "WAITING_FOR_REMOTE_KVS":
            return request.request_id in self._scheduler.finished_recving_kv_req_ids
        if request.status.name == "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR":
            return getattr(request.structured_output_request, "grammar", None) is not None
        return False


def has_blocks(request: Request) -> bool:
    return bool(request.num_computed_tokens or request.status.name == "WAITING_FOR_REMOTE_KVS")


def takes_remote_prompts(scheduler: Scheduler) -> bool:
    """Elsewhere a request's `kv_transfer_params` are only its client's claim."""
    transfer = scheduler.vllm_config.kv_transfer_config
    is_consumer = transfer is not None and transfer.is_kv_consumer
    return is_consumer and "Offload" not in type(scheduler.connector).__name__


def offloading_layout(scheduler: Scheduler) -> tuple[Any, int, int, int, int] | None:
    """The arguments of `HostTier`, if the connector is vLLM's own host-memory tier."""
    if type(scheduler.connector).__name__ != "OffloadingConnector":
        return None
    offloading = scheduler.connector.connector_scheduler
    manager = offloading.manager
    if type(manager).__name__ != "CPUOffloadingManager":
        return None
    groups = offloading.config.kv_group_configs
    window = ("sliding_window_size_in_chunks", "sliding_window_size_in_blocks")
    if not (whole := [group for group in groups if _either(group, *window) is None]):
        return None
    size = _either(whole[0], "tokens_per_chunk", "offloaded_block_size")
    capacity = _either(manager, "_num_chunks", "_num_blocks") * size // len(whole)
    hashes = _either(whole[0], "hashes_per_chunk", "hash_block_size_factor")
    return manager._policy, capacity, whole[0].group_idx, size, hashes


def longest_readable_hit(request: Request) -> int:
    """A prompt's last token is always computed, and some requests may read less, or nothing."""
    if getattr(request, "skip_reading_prefix_cache", False):
        return 0
    limit: int | None = getattr(request, "prefix_cache_hit_limit", None)
    return request.num_tokens - 1 if limit is None else min(limit, request.num_tokens - 1)


def mark_shared_boundary(request: Any, start: int, position: int) -> None:
    """Newer releases keep recurrent state only at a boundary known to be shared."""
    boundary = getattr(request, "shared_prefix_boundary", None)
    if boundary is not None and boundary <= start < position:
        request.shared_prefix_boundary = position
