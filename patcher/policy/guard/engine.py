"""One scheduler's guard: it starts each part of ours, and switches off the one that fails."""

import time
from collections.abc import Callable
from typing import Any

from ..recorder.hooks import Recorder, build_recorder
from ..server.api_verdict import Verdicts
from ..server.control import PrefillControl
from ..server.metrics import AT_REST, UNDER_STOCK
from ..vllm_view.release import Request, Scheduler
from .faults import Faults
from .policy import GuardedPolicy


class Guard:
    def __init__(self, scheduler: Scheduler) -> None:
        self.clock: Callable[[], float] = time.monotonic
        self.faults = Faults()
        self.refused: list[Request] = []
        self.recorder: Recorder | None = None
        self._scheduler = scheduler
        self._verdicts = Verdicts()
        self._notices: dict[str, float] = {}
        self._has_metrics = True
        # None leaves every decision to vLLM.
        scheduler.prefill_policy = None
        # Unguarded, so that a bad setting stops the server.
        self.control = PrefillControl(scheduler, lambda e: self.faults.note("live_profile", e))
        self._start_policy()
        try:
            self.recorder = build_recorder(scheduler, self._drop_recorder)
        except Exception as error:
            self._drop_recorder(error)

    def between_steps(self) -> None:
        if (guarded := self._scheduler.prefill_policy) and not guarded.policy:
            self._stop_policy()
        if self.control.live is None:
            return
        try:
            if not self.control.apply_live_profile():
                return
        except Exception as error:
            # It may have got as far as changing the knobs, which the policy must then follow.
            self.faults.note("live_profile", error)
        self._start_policy()
        self.record("knobs_changed")

    def refuses(self, request: Request) -> bool:
        scheduler = self._scheduler
        if not (guarded := scheduler.prefill_policy):
            return False
        if not (reason := guarded.call(lambda policy: self._verdicts.refusal(policy, request))):
            return False
        request.status, request.stop_reason = type(request.status).FINISHED_ERROR, reason
        self.refused.append(request)
        # This also makes an idle engine take a step.
        scheduler.finished_req_ids.add(request.request_id)
        if scheduler.finished_req_ids_dict is not None:
            scheduler.finished_req_ids_dict[request.client_index].add(request.request_id)
        self.record("refused", request)
        return True

    def record(self, event: str, *details: object) -> None:
        try:
            if self.recorder:
                getattr(self.recorder, event)(*details)
        except Exception as error:
            self._drop_recorder(error)

    def take_metrics(self) -> dict[str, float] | None:
        """What `PolicyMetrics.record` takes."""
        guarded, report = self._scheduler.prefill_policy, {}
        try:
            if self._has_metrics:
                report = self.control.take_metrics(guarded and guarded.policy, self.recorder)
        except Exception as error:
            self._has_metrics = False
            self._notices |= AT_REST
            self.faults.note("metrics", error)
        if self._notices or self.faults:
            report |= self._notices | self.faults.take_metrics()
            self._notices = {}
        return report or None

    def _start_policy(self) -> None:
        scheduler, control = self._scheduler, self.control
        guarded: Any = scheduler.prefill_policy
        try:
            config = control.announce()
            self.faults.start_afresh(config.log_line())
            if guarded and control.reconfigures(guarded.policy, config):
                return
            self._stop_policy()
            if policy := control.new_policy(config, lambda: self.clock()):
                scheduler.prefill_policy = GuardedPolicy(scheduler, policy, self.faults)
                self._notices |= {"active/stock": 0, f"active/{config.policy}": 1}
            elif not control.is_in_use:
                self._notices.clear()
        except Exception as error:
            self._stop_policy()
            self.faults.note("policy", error)

    def _stop_policy(self) -> None:
        if guarded := self._scheduler.prefill_policy:
            guarded.hand_back()
            self._scheduler.prefill_policy = None
            self._notices |= AT_REST
        self._notices |= UNDER_STOCK

    def _drop_recorder(self, error: Exception) -> None:
        """Its thread writes what it was given, and ends when the recorder is collected."""
        self.recorder = None
        self.faults.note("recorder", error)
