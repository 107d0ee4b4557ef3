"""Random servers and traffic, small enough that every limit is hit often."""

from dataclasses import dataclass
from unittest import mock

from hypothesis import strategies as st

from patcher.engine.shape import ModelShape

from .harness import Server, slots

MODEL_LENGTH = 1024
PREFIX_LENGTH = 200


@dataclass(frozen=True)
class Arrival:
    step: int
    length: int
    output: int
    priority: int
    family: int | None  # prompts of one family share their first PREFIX_LENGTH tokens
    abort_after: int | None


@dataclass(frozen=True)
class Scenario:
    shape: ModelShape
    budget: int
    seqs: int
    slots: int
    long_slots: int
    threshold: int
    caching: bool
    by_priority: bool
    overlapped: bool
    stages: int
    throttle_every: int
    arrivals: tuple[Arrival, ...]

    def server(self, **arguments):
        defaults = {
            "enable_prefix_caching": self.caching,
            "scheduling_policy": "priority" if self.by_priority else "fcfs",
            "async_scheduling": self.overlapped,
            "pipeline_parallel_size": self.stages,
        }
        try:
            return Server(self.shape, self.budget, self.seqs, **defaults | arguments)
        except ValueError as error:
            if "V1" not in str(error):
                raise
        # Some releases run an async pipeline only on the V2 runner, which a GPU host would pick.
        with mock.patch("vllm.config.vllm.HAS_TRITON", True):
            return Server(self.shape, self.budget, self.seqs, **defaults | arguments)

    def slot_knobs(self):
        return slots(self.slots, self.long_slots, self.threshold)

    def play(self, server, watch):
        """Runs the traffic to its end. `watch(throttled)` schedules each step."""
        last_arrival = max(arrival.step for arrival in self.arrivals)
        step = 0
        while step <= last_arrival or server.scheduler.has_unfinished_requests():
            assert step < 5000, "stalled"
            for number, arrival in enumerate(self.arrivals):
                if arrival.step == step:
                    prefix = [arrival.family] * PREFIX_LENGTH if arrival.family else []
                    server.submit(
                        str(number),
                        arrival.length,
                        arrival.output,
                        prefix[: arrival.length],
                        priority=arrival.priority if self.by_priority else 0,
                    )
                if arrival.abort_after and arrival.step + arrival.abort_after == step:
                    server.abort(str(number))
            watch(step % self.throttle_every != 0)
            server.catch_up()
            step += 1
        while server.in_flight:
            server.finish_oldest()


arrivals = st.builds(
    Arrival,
    step=st.integers(0, 12),
    length=st.one_of(st.integers(1, 100), st.integers(100, 900), st.integers(500, 900)),
    output=st.sampled_from([1, 2, 10, 60, 120]),
    priority=st.integers(0, 2),
    family=st.sampled_from([None, None, 1, 1, 2]),
    abort_after=st.sampled_from([None] * 6 + [1, 3, 9]),
)


@st.composite
def scenarios(draw):
    kind = draw(st.sampled_from(["dense", "dense", "hybrid", "window"]))
    block_size = draw(st.sampled_from([48, 64] if kind == "hybrid" else [8, 16, 32]))
    least_kv = {"dense": 1024, "hybrid": 1400, "window": 2100}[kind]
    shape = ModelShape(
        max_model_len=MODEL_LENGTH,
        kv_tokens=least_kv + draw(st.sampled_from([0, 300, 1000, 20_000])),
        block_size=block_size,
        hybrid=kind == "hybrid",
        window=96 if kind == "window" else None,
    )
    slot_count = draw(st.integers(2, 4))
    return Scenario(
        shape=shape,
        budget=draw(st.sampled_from([70, 100, 128, 257])),
        seqs=draw(st.sampled_from([16, 16, 4, 2])),
        slots=slot_count,
        long_slots=draw(st.integers(1, slot_count)),
        threshold=draw(st.sampled_from([0, 100, 400])),
        caching=kind == "hybrid" or draw(st.sampled_from([True, True, False])),
        by_priority=draw(st.booleans()),
        overlapped=draw(st.booleans()),
        stages=draw(st.sampled_from([1, 1, 2, 4])),
        throttle_every=draw(st.sampled_from([1, 1, 1, 2, 3])),
        arrivals=tuple(draw(st.lists(arrivals, min_size=3, max_size=14))),
    )
