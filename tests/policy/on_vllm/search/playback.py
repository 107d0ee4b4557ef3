"""Plays a scenario's clients and operator against a server, to the end."""

import json
import math
from pathlib import Path

from vllm.pooling_params import PoolingParams
from vllm.v1.core.sched.interface import PauseState

from tests.policy.on_vllm.harness import image

from .scenarios import PREFIX_LENGTH

MOST_STEPS = 5000
# What an empty step takes, beside the reference machine. Nothing else would move the clock.
EMPTY_STEP_S = 0.005


class Playback:
    def __init__(self, scenario, server, on_change=None):
        self.scenario, self.server, self._on_change = scenario, server, on_change
        self.step = 0
        self._to_come = dict(enumerate(scenario.arrivals))
        self._aborts = {}
        # Each session's latest request, and when that was first seen to have ended.
        self._last_turn, self._ended_s = {}, {}

    def run(self, schedule=None):
        """`schedule(throttled)` stands in for the server's own, to watch each step."""
        server, scheduler = self.server, self.server.scheduler
        while self._to_come or any(not r.is_finished() for r in server.requests.values()):
            assert self.step < MOST_STEPS, "stalled"
            self._operate()
            self._send()
            (schedule or server.schedule)(self.step % self.scenario.throttle_every != 0)
            if not any(batch.tokens for batch in server.in_flight):
                self._wait()
            server.catch_up()
            self.step += 1
        # The engine goes on stepping while a connector has copies to finish.
        while server.in_flight or scheduler.has_requests():
            self.step += 1
            assert self.step < MOST_STEPS, "stalled after the last request"
            if not server.in_flight:
                server.schedule()
            server.finish_oldest()
        return self

    def _due_s(self, number, arrival):
        if arrival.step > self.step:
            return math.inf
        if arrival.session is None:
            return arrival.seconds
        if any(n < number and a.session == arrival.session for n, a in self._to_come.items()):
            return math.inf
        if (last := self._last_turn.get(arrival.session)) is None:
            return arrival.seconds
        if not last.is_finished():
            return math.inf
        return self._ended_s.setdefault(last, self.server.now) + arrival.seconds

    def _send(self):
        for number, arrival in list(self._to_come.items()):
            if self._due_s(number, arrival) <= self.server.now:
                del self._to_come[number]
                self._submit(str(number), arrival)
        for name in self._aborts.pop(self.step, ()):
            self.server.abort(name)

    def _submit(self, name, arrival):
        prefix = [arrival.family] * PREFIX_LENGTH if arrival.family else []
        if last := self._last_turn.get(arrival.session):
            prefix = list(last.all_token_ids)
        fields = {"priority": arrival.priority}
        asked = {"target_ttft_ms": arrival.ttft_ms, "target_itl_ms": arrival.itl_ms}
        asked["tenant"] = arrival.tenant
        asked["service_tier"] = "flex" if arrival.flex else None
        fields["extra_args"] = {name: value for name, value in asked.items() if value}
        if arrival.images:
            fields["mm_features"] = [image(*shown) for shown in arrival.images]
        if self.scenario.pooling:
            fields |= {"sampling_params": None, "pooling_params": PoolingParams(task="embed")}
        request = self.server.submit(
            name, arrival.length, arrival.output, prefix[: arrival.length], **fields
        )
        if arrival.session is not None:
            self._last_turn[arrival.session] = request
        if arrival.abort_after:
            self._aborts.setdefault(self.step + arrival.abort_after, []).append(name)

    def _operate(self):
        scheduler = self.server.scheduler
        for change in self.scenario.changes:
            if change.step == self.step:
                self._write_live_profile(change)
                self._on_change(change)
        if self.step == self.scenario.drain_at:
            scheduler.set_pause_state(PauseState.PAUSED_NEW)
        elif scheduler.pause_state != PauseState.UNPAUSED and not scheduler.running:
            scheduler.set_pause_state(PauseState.UNPAUSED)

    def _write_live_profile(self, change):
        knobs = self.scenario.after(change).knobs(change.policy)
        lines = [f"{name}: {json.dumps(value)}\n" for name, value in knobs.items()]
        scheduler = self.server.scheduler
        path = Path(scheduler.scheduler_config.prefill_live_profile)
        path.write_text("".join(lines) + f"max_num_batched_tokens: {change.budget}\n")
        for _ in range(2):  # it must read the same twice
            scheduler.prefill_guard.control.live.file.poll()

    def _wait(self):
        server = self.server
        next_s = min((self._due_s(*coming) for coming in self._to_come.items()), default=math.inf)
        if next_s == math.inf or server.scheduler.has_unfinished_requests():
            next_s = server.now + EMPTY_STEP_S * self.scenario.slowdown
        server.now = max(server.now, next_s)
