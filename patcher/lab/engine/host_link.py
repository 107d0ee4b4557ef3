"""Stands in for the workers' half of vLLM's `OffloadingConnector`: copies take modelled time."""

import math
from collections import deque
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput


class _Copy(NamedTuple):
    end_s: float
    job: int
    request: str


class HostLink:
    """Each direction copies one job after another, beside the steps."""

    def __init__(self, block_seconds: float) -> None:
        self._block_seconds = block_seconds
        self._loads: deque[_Copy] = deque()
        self._stores: deque[_Copy] = deque()

    @property
    def next_end_s(self) -> float:
        return min((way[0].end_s for way in (self._loads, self._stores) if way), default=math.inf)

    @property
    def is_loading(self) -> bool:
        return bool(self._loads)

    def before_step(self, output: Any, start_s: float) -> float:
        """When the step can start: blocks that it reuses must have been stored first."""
        jobs = output.kv_connector_metadata
        if urgent := jobs.jobs_to_flush:
            for number in sorted(urgent & jobs.store_jobs.keys()):
                self._copy(self._stores, number, jobs.store_jobs.pop(number), start_s)
            start_s = max([start_s, *(copy.end_s for copy in self._stores if copy.job in urgent)])
        for number, job in jobs.load_jobs.items():
            self._copy(self._loads, number, job, start_s)
        return start_s

    def after_step(self, output: Any, end_s: float) -> Any:
        """What the workers report with the step. Its own blocks are stored from now on."""
        loaded, stored = _take_ended(self._loads, end_s), _take_ended(self._stores, end_s)
        for number, job in output.kv_connector_metadata.store_jobs.items():
            self._copy(self._stores, number, job, end_s)
        if not loaded and not stored:
            return None
        done = OffloadingWorkerMetadata(completed_jobs={copy.job: 1 for copy in loaded + stored})
        return KVConnectorOutput(
            finished_recving={copy.request for copy in loaded}, kv_connector_worker_meta=done
        )

    def _copy(self, way: deque[_Copy], number: int, job: Any, start_s: float) -> None:
        ends = getattr(job, "transfer_spec", None) or (job.src_spec, job.dst_spec)
        blocks = len(ends[way is self._loads].block_ids)  # those on the device
        start_s = max(start_s, way[-1].end_s) if way else start_s
        way.append(_Copy(start_s + blocks * self._block_seconds, number, job.req_id))


def _take_ended(way: deque[_Copy], now_s: float) -> list[_Copy]:
    ended = []
    while way and way[0].end_s <= now_s:
        ended.append(way.popleft())
    return ended
