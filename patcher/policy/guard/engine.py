"""One scheduler's guard: it starts each part of ours, and switches off the one that fails."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..config import Config
from ..engine.control import PrefillControl
from ..engine.outcomes import Outcomes
from ..engine.refusals import Verdicts
from ..engine.slow import cause_of_waiting
from ..engine.trial import Trial
from ..recorder.hooks import Recorder, build_recorder
from ..series import AT_REST, UNDER_STOCK
from ..timeline import TimedStep, Timelines
from ..vllm_view.ranks import is_in_lock_step
from ..vllm_view.release import Request, Scheduler
from .faults import Faults
from .policy import GuardedPolicy
from .ranks import join_ranks
from .timer import StepTimer


class Guard:
    def __init__(self, scheduler: Scheduler) -> None:
        # A simulation replaces these two later.
        self.clock: Callable[[], float] = time.monotonic
        self.wall_clock: Callable[[], float] = time.time
        self.faults = Faults()
        self.refused: list[Request] = []
        self.timer = StepTimer()
        self.timelines: Timelines | None = None
        self.recorder: Recorder | None = None
        self.outcomes: Outcomes | None = None
        self.trial: Trial | None = None
        self._scheduler = scheduler
        self._config: Config | None = None
        self._verdicts = Verdicts()
        self._notices: dict[str, float] = {}
        self._has_metrics = True
        # None leaves every decision to vLLM.
        scheduler.prefill_policy = None
        # Unguarded, so that a bad setting stops the server.
        self.control = PrefillControl(scheduler, lambda e: self.faults.note("live_profile", e))
        join_ranks(scheduler)
        if self.control.is_in_use:
            self.timelines = Timelines(scheduler)
        try:
            if scheduler.scheduler_config.record_trace:
                knobs = self.control.recorded_knobs()
                self.recorder = build_recorder(scheduler, knobs, self._drop_recorder)
                if is_in_lock_step(scheduler.vllm_config):  # A step's time is the slowest rank's.
                    self.recorder.stop_sampling_steps()
        except Exception as error:
            self._drop_recorder(error)
        self._follow_knobs()

    def between_steps(self) -> None:
        if (guarded := self._scheduler.prefill_policy) and not guarded.policy:
            self._fall_back()
        if self.control.live and self._applies_live_profile():
            self._follow_knobs()
            try:
                if self.recorder:
                    self.recorder.knobs_changed(self.control.recorded_knobs())
            except Exception as error:
                self._drop_recorder(error)
        if self.trial:
            self._follow_trial(self.trial)

    def arrived(self, request: Request) -> bool:
        """False if it is refused."""
        self._tell_trial(Trial.arrived)
        scheduler, reason = self._scheduler, None
        if guarded := scheduler.prefill_policy:
            reason = guarded.call(lambda policy: self._verdicts.refusal(policy, request))
        if reason:
            request.status, request.stop_reason = type(request.status).FINISHED_ERROR, reason
            self.refused.append(request)
            # This also makes an idle engine take a step.
            scheduler.finished_req_ids.add(request.request_id)
            if scheduler.finished_req_ids_dict is not None:
                scheduler.finished_req_ids_dict[request.client_index].add(request.request_id)
        self._time("arrived", request, self.clock(), self.wall_clock(), self.timer.last_ended)
        if reason:
            self.count("refused", request)
            if timeline := self._time("finished", request, self.clock()):
                self.record("finished", timeline, self.clock())
        return not reason

    def scheduled(self, output: Any) -> None:
        now, guarded = self.clock(), self._scheduler.prefill_policy
        step = self.timer.start(output, now)
        if guarded:
            guarded.end_step(output, step)
            if not guarded.policy:
                self.between_steps()
        causes = partial(cause_of_waiting, self._scheduler, output, guarded and guarded.policy)
        self._time("scheduled", output, step, now, causes)
        if step and self.recorder:
            self.record("scheduled", step)

    def step_done(self, output: Any) -> TimedStep | None:
        step = self.timer.finish(output, self.clock())
        if guarded := self._scheduler.prefill_policy:
            guarded.call(lambda policy: policy.step_done(step))
            if not guarded.policy:
                self.between_steps()
        if step:
            for timeline in self._time("step_done", step) or ():
                self.count("answered", timeline, step.ended)
        return step

    def finished(self, request: Request) -> None:
        now, timelines = self.clock(), self.timelines
        if timelines and (timeline := self._time("finished", request, now)):
            self.count("finished", timeline, now, self.timer.last_ended, timelines.prefill_s)
            self.record("finished", timeline, now)

    def _time(self, event: str, *details: object) -> Any:
        try:
            return getattr(self.timelines, event)(*details) if self.timelines else None
        except Exception as error:
            self.timelines = self.recorder = None
            self._drop_metrics(error, "timing")
            return None

    def record(self, event: str, *details: object) -> None:
        try:
            if self.recorder:
                getattr(self.recorder, event)(*details)
        except Exception as error:
            self._drop_recorder(error)

    def count(self, event: str, *details: object) -> None:
        try:
            if self.outcomes:
                getattr(self.outcomes, event)(*details)
        except Exception as error:
            self._drop_metrics(error)

    def take_metrics(self) -> dict[str, float] | None:
        """What `PolicyMetrics.record` takes."""
        guarded, report = self._scheduler.prefill_policy, {}
        try:
            if self._has_metrics:
                policy = guarded and guarded.policy
                report = self.control.take_metrics(policy, self.outcomes, self.recorder, self.trial)
        except Exception as error:
            self._drop_metrics(error)
        if self._notices or self.faults:
            report = self._notices | report | self.faults.take_metrics()
            self._notices = {}
        return report or None

    def close(self) -> None:
        self._end_trial("the server stopped")
        self.record("close")

    def _applies_live_profile(self) -> bool:
        try:
            return self.control.apply_live_profile()
        except Exception as error:
            # It may have got as far as changing the knobs, which the policy must then follow.
            self.faults.note("live_profile", error)
            return True

    def _follow_knobs(self) -> None:
        try:
            config = self._config = self.control.announce()
            self.faults.start_afresh(config.log_line())
        except Exception as error:
            self._fall_back()
            self.faults.note("policy", error)
            return
        if self.trial and self.trial.config != config:
            is_same = replace(self.trial.config, trial_minutes=config.trial_minutes) == config
            why = "the live profile stopped it" if is_same else "the settings changed"
            if config.trial_minutes == self.trial.config.trial_minutes:
                config = replace(config, trial_minutes=0)
            self._end_trial(why, may_start_anew=bool(config.trial_minutes))
        try:
            if config.trial_minutes and self.recorder and not self.trial:
                self.trial = Trial(config, self.recorder)
        except Exception as error:
            self.faults.note("trial", error)
        try:
            if self._has_metrics and self.control.is_in_use and not self.outcomes:
                self.outcomes = Outcomes(config)
        except Exception as error:
            self._drop_metrics(error)
        self.count("reconfigure", config)
        self._run(None if self.trial and self.trial.is_stock else config)

    def _follow_trial(self, trial: Trial) -> None:
        was_stock = trial.is_stock
        self._tell_trial(Trial.advance, self.wall_clock(), len(self._scheduler.requests))
        if trial.is_complete or not self.recorder:
            self._end_trial("its time was up" if trial.is_complete else "the recorder failed")
            self._run(self._config)
        elif self.trial and trial.is_stock != was_stock:
            self._run(None if trial.is_stock else self._config)

    def _tell_trial(self, event: Callable[..., None], *details: object) -> None:
        try:
            if self.trial:
                event(self.trial, *details)
        except Exception as error:
            self.faults.note("trial", error)
            self._end_trial("it failed")
            self._run(self._config)

    def _end_trial(self, why: str, may_start_anew: bool = False) -> None:
        trial, self.trial = self.trial, None
        if not trial:
            return
        try:
            if not may_start_anew:
                self.control.forget_trial()
            trial.end(why, self.wall_clock())
            self._notices |= trial.take_metrics()
        except Exception as error:
            self.faults.note("trial", error)

    def _run(self, config: Config | None) -> None:
        """Puts that policy in force, or stock."""
        scheduler, control = self._scheduler, self.control
        guarded: Any = scheduler.prefill_policy
        try:
            if guarded and control.reconfigures(guarded.policy, config):
                return
            self._stop_policy()
            if config and (policy := control.new_policy(config, lambda: self.clock())):
                scheduler.prefill_policy = GuardedPolicy(scheduler, policy, self.faults)
                self._notices |= {"active/stock": 0, f"active/{config.policy}": 1}
            elif not control.is_in_use:
                self._notices.clear()
        except Exception as error:
            self._fall_back()
            self.faults.note("policy", error)

    def _fall_back(self) -> None:
        self._stop_policy()
        self.control.model = None  # What it has learned may be what failed.
        self._end_trial("the policy failed and fell back to stock")

    def _stop_policy(self) -> None:
        if guarded := self._scheduler.prefill_policy:
            guarded.hand_back()
            self._scheduler.prefill_policy = None
            self._notices |= AT_REST
        self._notices |= UNDER_STOCK

    def _drop_metrics(self, error: Exception, cause: str = "metrics") -> None:
        self._has_metrics, self.outcomes = False, None
        self._notices |= AT_REST
        self.faults.note(cause, error)

    def _drop_recorder(self, error: Exception) -> None:
        """Its thread writes what it was given, and ends when the recorder is collected."""
        self.recorder = None
        self.faults.note("recorder", error)
