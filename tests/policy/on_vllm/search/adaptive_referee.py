"""The rules of `adaptive`: its order, its steps' size, and what an overdue prompt may count on.

The policy acts on times that it has learned, and the referee on the true cost model. So a rule
is judged wherever it holds for any estimate within `ERROR` of the truth.
"""

import math
from itertools import permutations

from .due_times import DueTimes
from .referee import Referee
from .scenarios import LEAST_TARGET_MS
from .search import excuse

# How far the policy's learned times may be from the true ones.
ERROR = 1.5
# The policy's constants, stated again so that a change to one is noticed.
STRETCH, LEAST_CHUNK, MOST_BLOCKED = 1.1, 32, 4
FREE_STEPS, FOR_SMALL_STEPS, LEAST_OVERHEAD = 2, 1.1, 0.1
STEPS_TO_LEARN = 5


class AdaptiveReferee(Referee):
    def __init__(self, scenario, server, tally):
        super().__init__(scenario, server, tally, "adaptive")
        self.least_chunk = self.block if scenario.shape.hybrid else LEAST_CHUNK
        self.due_times = DueTimes(scenario, self.step)
        self.prefill_sizes = []
        self.steps_alone = 0
        # Steps that overlap are timed together.
        self.steps_to_learn = STEPS_TO_LEARN * server.max_in_flight

    def check_policy(self):
        step = self.step
        self.due_times.note_arrivals()
        counted = self.server.policy.take_metrics()
        self.growth = next((n.split("/")[1] for n in counted if n.startswith("grown_steps/")), None)
        if step.prompts and not step.throttled:
            self.check_order()
            self.check_overdue_room()
            self.check_use_of_the_step()
            self.check_target()
            self.check_size()
        self.steps_alone += bool(step.tokens and not step.chunks)
        if step.chunks:
            self.prefill_sizes.append(self.size())

    def check_order(self):
        step, least = self.step, self.least_chunk
        for first, later in permutations(step.prompts, 2):
            if not (first in step.chunks or later in step.chunks) or first in step.preempted:
                continue
            if not (rule := self.goes_first(first, later)):
                continue
            if first in step.waiting and not self.could_start(first, later in step.admitted):
                continue
            # Elsewhere vLLM makes it stop short of its end, and leaves the rest to others.
            may_stop = self.scenario.drafter or not self.dense
            had_its_fill = first in step.chunks and (may_stop or first not in step.partial)
            self.require(
                had_its_fill
                # What is too little for the least chunk may go to a prompt that ends in it.
                or (later not in step.partial and step.chunks.get(later, 0) + step.idle < least)
                or later not in step.chunks
                or any(self.prefix_in_progress(r, later) for r in step.was_waiting),
                rule,
                *self.upsets,
            )

    def goes_first(self, request, other):
        """The rule by which it surely does, if there is one."""
        if self.is_flex(request) != self.is_flex(other):
            return self.is_flex(other) and "order: flex last"
        if request.priority != other.priority:
            return request.priority < other.priority and "order: priority"
        if self.arrival(request).ttft_ms or self.arrival(other).ttft_ms:
            return None
        if self.is_flex(request) and self.scenario.cold_wait_s:
            return None  # flex work is promised no wait
        if self.due_times.is_overdue_on_arrival_of(request, other):
            return "overdue: passed"
        return self.due_times.goes_first(request, other) and "order: least work"

    def check_overdue_room(self):
        """Those that pass it leave it room to start once the earlier requests have ended."""
        for request in self.step.waiting:
            if any(self.goes_first(request, r) == "overdue: passed" for r in self.step.admitted):
                later = [r for r in self.scheduler.running if request.arrival_time < r.arrival_time]
                tokens = sum(r.num_tokens for r in (request, *later))
                self.require(tokens <= self.scenario.shape.kv_tokens, "overdue: its room was taken")

    def check_use_of_the_step(self):
        step = self.step
        window = 1 + self.scheduler.num_spec_tokens
        smallest = self.block if self.scenario.shape.hybrid else window
        if step.idle + sum(step.chunks.values()) < smallest:
            return
        partial = [request for request in step.partial if not self.is_flex(request)]
        if partial or (step.partial and not step.decodes):
            self.require(step.chunks, "use: prefills did not advance", *self.upsets)
        elif step.admitted or any(map(self.could_start, step.waiting)):
            self.require(step.chunks, "use: a prompt that fits was left waiting", *self.upsets)
        if self.dense and partial and step.idle >= LEAST_CHUNK and self.knows_larger_steps():
            is_used = step.seconds >= self.shortest_step_s() / ERROR
            self.require(is_used, "use: budget and time both idled", *self.upsets)

    def knows_larger_steps(self):
        """Has timed some, and with no target the decodes alone too, by which a step is sized."""
        tokens, _ = self.size()
        larger = sum(timed > tokens for timed, _ in self.timed_sizes())
        knows_decodes = self.scenario.target_ms or self.steps_alone >= 8 * STEPS_TO_LEARN
        return knows_decodes and larger >= self.steps_to_learn

    def check_target(self):
        """A step keeps the target or its decodes' own time, or the policy counts a true reason."""
        step = self.step
        if not step.chunks or (target_s := self.target_s()) == math.inf:
            return
        most_s = STRETCH * max(target_s, self.seconds_with(0))
        is_kept = step.seconds <= most_s or self.size()[0] <= self.least_chunk
        misjudged = self.its_size_was_new, self.the_learned_time_was_a_little_off
        self.require(is_kept or self.growth, "target: missed", *misjudged)
        is_true = {"kv_room": self.kv_room_is_short}.get(self.growth, self.keeping_it_is_costly)
        has_cause = is_kept or not self.growth or is_true()
        self.require(has_cause, "target: gave way for nothing", *misjudged)

    def check_size(self):
        """With no target, a step ends where a larger one would do little more for its time."""
        step = self.step
        if step.chunks and self.slowed_decodes() and not self.scenario.target_ms:
            alone_s = self.seconds_with(0)
            fixed_s = alone_s - self.scenario.cost.weight_read_ms / 1000
            most_s = max(FREE_STEPS * alone_s, fixed_s / (1 - 1 / FOR_SMALL_STEPS))
            pays = step.seconds <= ERROR**2 * most_s or self.size()[0] <= self.least_chunk
            is_right = pays or self.kv_room_is_short()
            self.require(is_right, "size: larger than pays", self.its_size_was_new)

    def keeping_it_is_costly(self):
        """By the true times, even with every prompt in hand counted as waiting."""
        step, target_s = self.step, self.target_s() / self.scenario.stages
        decodes, everyone = len(step.decodes), len(step.decodes) + len(step.prompts)
        alone_s, true, budget = self.seconds_with(0), self.scenario.cost, self.scenario.budget
        per_token_s, start = true.layers_seconds(budget, 1) / budget, self.deepest_start()

        def cost(tokens):
            attention_s = true.per_attention_pair_ns * tokens * (start + tokens / 2) / 1e9
            waiting_s = everyone * self.seconds_with(tokens) - decodes * alone_s
            return waiting_s / (per_token_s * tokens + attention_s)

        sizes = range(self.least_chunk, budget + 1, self.least_chunk)
        kept = [cost(n) for n in sizes if self.seconds_with(n) <= target_s]
        is_wasteful = true.step_overhead_ms / 1000 > LEAST_OVERHEAD * target_s / ERROR
        is_costly = min(kept, default=math.inf) > min(map(cost, sizes)) * 1.05
        return is_costly or is_wasteful

    @excuse(cap=0.005)
    def the_learned_time_was_a_little_off(self):
        return self.step.seconds <= ERROR * self.target_s()

    def kv_room_is_short(self):
        """The decodes could grow into the blocks that the prompts still need."""
        running = self.scheduler.running
        to_come = sum(r.num_prompt_tokens + r.max_tokens - r.num_computed_tokens for r in running)
        groups = 1 if self.dense else 2
        return groups * (self.blocks(to_come) + 2 * len(running)) > self.server.free_blocks()

    def deepest_start(self):
        return max((self.step.starts[request] for request in self.step.chunks), default=0)

    def seconds_with(self, tokens):
        """The true time of this step's decodes, beside a chunk of that size."""
        step = self.step
        decodes = [r for r in step.due if r in step.tokens]
        start = self.deepest_start() * bool(tokens)
        sizes, context = [step.tokens[r] for r in decodes], [step.starts[r] for r in decodes]
        return self.scenario.cost.step_seconds([*sizes, tokens], [*context, start])

    @excuse(cap=0.04)
    def its_size_was_new(self):
        tokens, pairs = self.size()
        alike = [t >= tokens / ERROR and p >= pairs / ERROR for t, p in self.timed_sizes()]
        return sum(alike) < self.steps_to_learn

    def size(self):
        """The step's prompt tokens, and the pairs that their attention computes."""
        chunks, starts = self.step.chunks, self.step.starts
        return sum(chunks.values()), sum(n * (starts[r] + n / 2) for r, n in chunks.items())

    def timed_sizes(self):
        untimed = len(self.server.in_flight) - 1
        return self.prefill_sizes[: -untimed or None]

    def slowed_decodes(self):
        """Those that count. A prompt is not slowed for those of a lower rank."""
        step = self.step
        best = min(map(self.rank, step.chunks))
        decodes = [r for r in step.due if r in step.tokens and not self.is_flex(r)]
        return [request for request in decodes if self.rank(request) <= best]

    def target_s(self):
        return min(map(self.asked_s, self.slowed_decodes()), default=math.inf)

    def shortest_step_s(self):
        """The modelled clock runs a pipeline's steps in turn, so this is a lower limit."""
        step = self.step
        targets = [self.asked_s(r) / self.scenario.stages for r in (*step.decodes, *step.chunks)]
        if self.scenario.target_ms and step.chunks and self.slowed_decodes():
            return min(targets)
        return min([FREE_STEPS * self.seconds_with(0) / self.scenario.stages, *targets])

    def asked_s(self, request):
        asked_ms = self.arrival(request).itl_ms
        ms = max(asked_ms, LEAST_TARGET_MS) if asked_ms else self.scenario.target_ms
        return (ms or math.inf) / 1000

    def could_start(self, request, a_sequence_was_free=False):
        """Whether nothing but the order and the step's size can have kept it waiting."""
        step, running = self.step, self.scheduler.running
        # vLLM admits nobody in a step with a preemption, and flex work leaves headroom.
        if step.draining or step.preempted or (self.is_flex(request) and running):
            return False
        if not (a_sequence_was_free or len(running) < self.scenario.seqs):
            return False
        if self.may_be_held(request) or self.awaits_a_prefix(request):
            return False
        too_large = [r for r in step.waiting if not self.fits(r)]
        return not (
            getattr(request, "num_stale_output_tokens", 0)
            or request in too_large
            or len(too_large) > MOST_BLOCKED
            or any(map(self.due_times.may_be_overdue, too_large))
        )

    def fits(self, request):
        """Even with no hit, and with every running request at its full length."""
        scenario = self.scenario
        to_come = sum(
            self.blocks(r.num_prompt_tokens + r.max_tokens) - r.num_computed_tokens // self.block
            for r in self.scheduler.running
        )
        blocks = self.blocks(request.num_tokens) + scenario.drafter
        if scenario.shape.window:
            blocks, to_come = 2 * blocks, 2 * to_come
        elif scenario.shape.hybrid:
            states = 1 + self.server.max_in_flight + self.scheduler.num_spec_tokens
            blocks += states * (1 + len(self.step.partial))
        return blocks + to_come <= min(self.step.free_before, self.server.free_blocks())
