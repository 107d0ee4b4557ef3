"""Drives vLLM's real scheduler the way its engine loop does."""

from collections import Counter
from dataclasses import replace

from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.request import RequestStatus

from patcher.lab.engine.core import Engine, build_config
from patcher.lab.engine.shape import ModelShape, model_folder
from patcher.lab.sim.clock import Clock
from patcher.lab.sim.cost import SMOOTH

DENSE = ModelShape(max_model_len=131_072, kv_tokens=200_000)
HYBRID = replace(DENSE, hybrid=True, block_size=1072)


def slots(p, long=None, threshold=0):
    return {
        "max_num_partial_prefills": p,
        "max_long_partial_prefills": long or p,
        "long_prefill_token_threshold": threshold,
    }


def adaptive(target_ms=50):
    return {"prefill_policy": "adaptive", "target_itl_ms": target_ms}


# A target that no step comes near, for tests of the order alone.
UNHURRIED = adaptive(60_000)


def eagle():
    draft = {"method": "eagle", "model": str(model_folder()), "num_speculative_tokens": 3}
    return {"speculative_config": draft}


def image(name, offset, length):
    position = PlaceholderRange(offset=offset, length=length)
    return MultiModalFeatureSpec(data=None, modality="image", identifier=name, mm_position=position)


def _of_the_clock(name):
    return property(
        lambda server: getattr(server.clock, name),
        lambda server, value: setattr(server.clock, name, value),
    )


class Server(Engine):
    def __init__(self, shape=DENSE, budget=4096, seqs=48, adjust=None, stats=False, **arguments):
        arguments.setdefault("async_scheduling", False)
        config = build_config(shape, max_num_batched_tokens=budget, max_num_seqs=seqs, **arguments)
        if adjust:
            adjust(config)
        super().__init__(shape, config, stats)
        self.shape, self.budget = shape, budget
        self.requests = {}
        self.generated = Counter()
        self.finished = []
        self.found_it_idle = set()
        # Set `clock.effects` for a floor, pauses or an image encoder's time.
        self.clock = Clock(SMOOTH.cost)
        self.clock.attach(self.scheduler)
        self.durations = []

    now = _of_the_clock("now")
    cost = _of_the_clock("cost")

    def schedule(self, throttle_prefills=False):
        batch = super().schedule(throttle_prefills)
        self.durations.append(self.clock.launch([batch])[1])
        if self.link and not batch.tokens:
            self.now += 0.001  # vLLM's pause between idle steps, in which copies go on
        return batch

    def finish_oldest(self, **output_fields):
        self.clock.collect()
        return super().finish_oldest(**output_fields)

    def submit(self, name, length, output=1, prefix=(), **fields):
        """Adds a prompt that shares `prefix`, and nothing after it, with any other."""
        prompt = [*prefix, *[1000 + len(self.requests)] * (length - len(prefix))]
        fields.setdefault("arrival_time", float(len(self.requests)))
        if not self.scheduler.requests:
            self.found_it_idle.add(name)
        self.requests[name] = self.add(name, prompt, output, **fields)
        return self.requests[name]

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def give_encoder(self, tokens):
        """What a multimodal model's processor would set up."""
        self.scheduler.max_num_encoder_input_tokens = tokens
        self.scheduler.encoder_cache_manager = EncoderCacheManager(cache_size=tokens)

    def step(self, throttle=False, **output_fields):
        tokens = self.schedule(throttle).tokens
        self.catch_up(**output_fields)
        return tokens

    def catch_up(self, **output_fields):
        if len(self.in_flight) >= self.max_in_flight or not self.in_flight[-1].tokens:
            for output in self.finish_oldest(**output_fields):
                self.generated[output.request_id] += len(output.new_token_ids)
                if output.finish_reason is not None:
                    self.finished.append(output.request_id)

    def run(self, limit=2000):
        """Steps until every request is done, and returns the steps."""
        steps = []
        while self.scheduler.has_unfinished_requests():
            assert len(steps) < limit, f"stalled at {steps[-3:]}"
            steps.append(self.step())
        return steps

    def reasons(self):
        return self.policy.explain()

    def partial(self):
        return [r.request_id for r in self.scheduler.running if r.is_prefill_chunk]

    def preemptions(self):
        return sum(request.num_preemptions for request in self.requests.values())

    def free_blocks(self):
        return self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
