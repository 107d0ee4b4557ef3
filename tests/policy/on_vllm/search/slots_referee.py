"""The rules of `slots`: its limits, its order, even shares, and the rotation of whole blocks."""

from collections import Counter

from .referee import Referee
from .search import excuse


class SlotsReferee(Referee):
    def __init__(self, scenario, server, tally):
        super().__init__(scenario, server, tally, "slots")
        self.threshold = scenario.threshold or int(0.04 * scenario.shape.max_model_len)
        self.long = {}
        self.steps_missed = Counter()
        # Where a prompt leaves one that was cached when it started.
        self.junctions = {}

    def judge_a_step(self, throttled):
        if self.scenario.shape.hybrid:
            for request in self.scheduler.requests.values():
                if not request.num_computed_tokens:
                    self.junctions[request] = self.attention_hit(request)
        super().judge_a_step(throttled)

    def check_policy(self):
        step = self.step
        for request in step.admitted:
            self.long[request] = request.num_tokens - step.starts[request] > self.threshold
        # A preempted request's output can land after it resumes, which reopens its prompt.
        holders = [r for r in step.partial if r.num_computed_tokens < r.num_tokens]
        self.require(len(holders) <= self.scenario.slots, "limits: over P")
        long_holders = sum(self.long[request] for request in holders)
        self.require(long_holders <= self.scenario.long_slots, "limits: over L")
        if self.scenario.shape.hybrid:
            self.check_rotation()
        else:
            self.check_order()
            self.check_shares()

    def check_order(self):
        step, scenario = self.step, self.scenario
        for waiting in step.waiting:
            if waiting.num_preemptions or self.awaits_a_prefix(waiting):
                continue
            is_long = waiting.num_tokens - step.prompts[waiting] > self.threshold
            may_be_passed = is_long and scenario.long_slots < scenario.slots
            for request in step.admitted:
                if not request.num_preemptions:
                    self.require(
                        request < waiting or (may_be_passed and not self.long[request]),
                        "order: not first come",
                        self.a_planned_hit_was_evicted,
                        self.a_hit_has_made_one_short,
                    )

    def check_shares(self):
        step = self.step
        if step.throttled or not step.partial:
            return
        # vLLM may pad a prompt of one token to a speculative window, so that much is set aside.
        for_drafts = self.scheduler.num_spec_tokens * sum(
            step.chunks[r] == 1 for r in step.admitted
        )
        for_tails = (self.least_tail - 1) * len(step.partial)
        self.require(step.idle <= for_drafts + for_tails, "shares: budget idled", *self.upsets)
        if len(step.partial) > 1 and all(request in step.partial for request in step.chunks):
            shares = [step.chunks.get(request, 0) for request in step.partial]
            self.require(
                max(shares) - min(shares) <= self.least_tail, "shares: uneven", *self.upsets
            )

    def check_rotation(self):
        step = self.step
        for request in step.chunks:
            self.steps_missed[request] = 0
        if step.throttled:
            return
        if not (step.cut_at_junction or all(map(self.stopped_at_a_shared_prefix, self.hungry()))):
            self.require(
                step.idle < self.block,
                "rotation: a block idled",
                self.a_running_request_found_no_block,
                self.vllm_refused_an_admission,
            )
        had_a_block = step.idle + sum(step.chunks.values()) >= self.block
        for request in step.partial:
            self.steps_missed[request] += had_a_block and request not in step.chunks
            self.require(self.steps_missed[request] <= 2 * self.scenario.slots, "rotation: missed")

    def hungry(self):
        """vLLM ends a chunk at the last block that can be read back, one sooner with a drafter."""
        tail = (1 + self.scenario.drafter) * self.block
        return [r for r in self.step.partial if r.num_tokens - r.num_computed_tokens > tail]

    @excuse(cap=0.01)
    def a_hit_has_made_one_short(self):
        """Until it is looked up again, it waits among the long prompts."""
        step = self.step
        return any(
            r.num_tokens - step.prompts[r] <= self.threshold < r.num_tokens - step.least_hit[r]
            for r in step.waiting
        )

    def stopped_at_a_shared_prefix(self, request):
        """Recurrent state can be shared only from where a chunk ended."""
        return request in self.step.chunks and request.num_computed_tokens in self.stops(request)

    def stops(self, request):
        others = self.server.requests.values()
        return {self.junctions[request], *(self.shared_prefix(other, request) for other in others)}

    def attention_hit(self, request):
        pool, tokens = self.scheduler.kv_cache_manager.block_pool, 0
        for block_hash in request.block_hashes:
            if not pool.get_cached_block(block_hash, [0]):
                break
            tokens += self.block
        return tokens
