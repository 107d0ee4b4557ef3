"""Judges each step by the documented rules, from vLLM's state alone and never the policy's.

A broken rule is excused only by something seen in that very step, and only so often.
"""

import gc
from math import ceil

from vllm.v1.request import Request

from .playback import Playback
from .scenarios import PREFIX_LENGTH
from .search import excuse
from .witness import Witness


class Referee:
    """The rules that hold under every policy."""

    def __init__(self, scenario, server, tally, policy):
        self.policy = policy
        self.scenario, self.server, self.scheduler = scenario, server, server.scheduler
        self.require = tally.require
        self.step = Witness(server)
        self.refused = set()
        self.changed_s = 0.0
        self.block = scenario.shape.block_size
        self.dense = not (scenario.shape.hybrid or scenario.shape.window)
        # Several MTP modules read ahead, so vLLM leaves a prompt's last chunk at least this long.
        self.least_tail = max(1, getattr(self.scheduler, "num_prefill_lookahead", 1))
        # What makes vLLM leave a step's plan.
        self.upsets = (
            self.a_running_request_found_no_block,
            self.a_planned_hit_was_evicted,
            self.vllm_refused_an_admission,
        )

    def judge(self):
        playback = Playback(self.scenario, self.server, self.follow).run(self.judge_a_step)
        self.check_the_end()
        return playback

    def follow(self, change):
        self.scenario, self.policy = self.scenario.after(change), change.policy
        self.changed_s = self.server.now

    def judge_a_step(self, throttled):
        self.step.schedule(throttled, self.scenario.budget)
        self.require(self.step.idle >= 0, "budget: exceeded")
        self.check_refusals()
        if self.policy == "stock":
            return
        self.check_decodes()
        self.check_preemptions()
        self.check_holding()
        self.check_progress()
        self.check_alignment()
        self.check_shared_prefixes()
        self.check_room()
        self.check_policy()

    def check_policy(self):
        """A policy's own rules."""

    def check_decodes(self):
        """Where blocks run out, vLLM preempts from the end of its list, or stops there."""
        step = self.step
        places = [place for place, r in enumerate(step.was_running) if r in step.refused]
        beyond_the_blocks = {*step.preempted, *step.was_running[places[-1] :]} if places else set()
        if step.due:
            self.require(self.unserved() <= beyond_the_blocks, "decodes first")

    def check_preemptions(self):
        step = self.step
        for request in step.preempted:
            self.require(step.refused or self.is_outranked(request), "preempted: for nobody")

    def check_refusals(self):
        for request in self.server.requests.values():
            if request.status.name == "FINISHED_ERROR" and request not in self.refused:
                self.refused.add(request)
                self.require(self.scenario.shed_late, "refused: without the setting")
                self.require(request not in self.step.arrived_s, "refused: after it was accepted")
                was_idle = request.request_id in self.server.found_it_idle
                # Paused sessions keep their room on an idle server too.
                self.require(
                    not was_idle or self.scenario.cold_wait_s, "refused: by an idle server"
                )

    def check_holding(self):
        """The reason is what the operator is told. `check_progress` does not take its word."""
        if self.scenario.cold_wait_s and self.step.waiting:
            for name, reason in self.server.reasons().items():
                if reason == "cold_wait":
                    self.require(self.may_be_held(self.server.requests[name]), "held: too long")

    def check_progress(self):
        step = self.step
        waiting = [r for r in step.was_waiting if not (step.draining or self.may_be_held(r))]
        if step.was_idle and not (step.decodes or step.preempted) and (step.was_running or waiting):
            self.require(
                step.tokens or any(r.status.name == "WAITING_FOR_REMOTE_KVS" for r in step.waiting),
                "progress: a step was empty",
                self.a_running_request_found_no_block,
                self.vllm_put_one_off,
            )

    def check_alignment(self):
        """vLLM itself ends a chunk before an image that the encoder has no room for."""
        if self.scenario.shape.hybrid and self.step.chunks:
            inside = [
                request
                for request in self.split()
                if all(
                    request.num_computed_tokens != at for _, at, _ in self.arrival(request).images
                )
            ]
            self.require(not inside, "blocks: one was split")

    def check_shared_prefixes(self):
        step = self.step
        for index, request in enumerate(step.admitted if self.dense else ()):
            for other in step.partial:
                if other in step.admitted[index:]:
                    continue
                shared = self.shared_prefix(request, other)
                # A drafter needs the last block that it could read computed afresh.
                readable = shared - self.block * self.scenario.drafter
                if step.starts.get(other, other.num_computed_tokens) < shared:
                    self.require(step.starts[request] >= readable, "prefix: computed twice")

    def check_room(self):
        """Of the blocks that were free as the step began. Its decodes may take some of them."""
        step = self.step
        if self.dense and step.admitted:
            taken = sum(step.blocks_taken.get(request, 0) for request in step.decodes)
            has_room = self.blocks_owed() <= self.server.free_blocks() + taken
            self.require(has_room, "room: admitted without it")

    def check_the_end(self):
        for name, request in self.server.requests.items():
            arrival = self.arrival(request)
            if not arrival.abort_after:
                tokens = 0 if self.scenario.pooling or request in self.refused else arrival.output
                ended_once = self.server.finished.count(name) == 1
                self.require(
                    ended_once and self.server.generated[name] == tokens, "lost: a request"
                )
        empty = self.scheduler.get_request_counts() == (0, 0)
        all_free = self.server.free_blocks() == self.scenario.shape.kv_blocks - 1
        self.require(empty and all_free, "leak: blocks")
        self.server.step()
        memory = memory_of(self.scheduler.prefill_policy, self.server.guard)
        kept = [found for found in memory if isinstance(found, Request)]
        self.require(not kept, "leak: the policy keeps a request")

    @excuse(cap=0.01)
    def a_running_request_found_no_block(self):
        return any(request in self.step.refused for request in self.step.was_running)

    @excuse(cap=0.01)
    def vllm_refused_an_admission(self):
        """It does so with a hit on recurrent state that it is moving."""
        return any(request in self.step.refused for request in self.step.waiting)

    @excuse(cap=0.01)
    def a_planned_hit_was_evicted(self):
        step = self.step
        return any(
            (step.starts[r] if r in step.starts else step.hit(r)) < step.prompts[r]
            for r in step.was_waiting
        )

    @excuse(cap=0.02)
    def vllm_put_one_off(self):
        """For a connector's answer, the encoder cache, or the blocks of an aborted load."""
        step = self.step
        awaits_blocks = step.lingering and self.vllm_refused_an_admission()
        return step.put_off or step.stopped_at_an_image or awaits_blocks

    def unserved(self):
        """Flex decodes may sit a step out for others, and lower ranks may be preempted."""
        step = self.step
        others_are_there = not all(map(self.is_flex, (*step.prompts, *step.decodes)))
        return {
            request
            for request, tokens in step.due.items()
            if step.tokens.get(request) != tokens
            and not (self.is_flex(request) and others_are_there)
            and not (request in step.preempted and self.is_outranked(request))
        }

    def is_flex(self, request):
        return self.policy == "adaptive" and self.arrival(request).flex

    def rank(self, request):
        return self.is_flex(request), request.priority

    def is_outranked(self, request):
        """A priority takes a sequence for a prompt. Flex work also yields blocks to decodes."""
        step = self.step
        rivals = (*step.was_waiting, *step.was_running * self.is_flex(request))
        is_lower = any(self.rank(r) < self.rank(request) for r in rivals)
        return self.policy == "adaptive" and (is_lower or self.may_be_over_its_share(request))

    def may_be_over_its_share(self, request):
        """Another tenant waits, and its own keeps a request running."""
        step, tenant = self.step, self.arrival(request).tenant
        kept = (r for r in step.was_running if r is not request)
        return any(self.arrival(r).tenant != tenant for r in step.was_waiting) and any(
            self.arrival(r).tenant == tenant for r in kept
        )

    def may_be_held(self, request):
        """A policy that is switched on counts a wait from then."""
        since_s = max(self.step.arrived_s[request], self.changed_s)
        is_new = request.status.name == "WAITING" or request in self.step.admitted
        return is_new and self.step.now - since_s < (self.scenario.cold_wait_s or 0)

    def split(self):
        ends = {request: request.num_computed_tokens for request in self.step.chunks}
        return [r for r, end in ends.items() if end % self.block and end < r.num_tokens - 1]

    def arrival(self, request):
        return self.scenario.arrivals[int(request.request_id)]

    def blocks(self, tokens):
        return ceil(tokens / self.block)

    def blocks_owed(self):
        """What the prompts that are part-way through still need, in one layer."""
        held = self.scheduler.kv_cache_manager.get_block_ids
        return sum(
            max(0, self.blocks(r.num_tokens) - len(held(r.request_id)[0]))
            for r in self.step.partial
        )

    def shared_prefix(self, request, other):
        """The whole blocks of `other` that the request could read, in tokens."""
        mine, theirs = self.arrival(request), self.arrival(other)
        if other is request or not (self.scenario.caching and mine.family):
            return 0
        if mine.family != theirs.family or mine.images or theirs.images:
            return 0
        shared = min(PREFIX_LENGTH, mine.length, request.num_tokens - 1, theirs.length)
        return shared // self.block * self.block

    def prefix_in_progress(self, request, other):
        """Whether, as the step began, `other` had yet to compute something that both need."""
        step = self.step
        is_computing = other in step.chunks or other in step.was_running
        start = step.starts.get(other, step.prompts[other])
        return is_computing and start < self.shared_prefix(request, other)

    def awaits_a_prefix(self, request):
        return any(self.prefix_in_progress(request, other) for other in self.step.prompts)


def memory_of(*parts):
    """Every object that the policy holds, without looking inside vLLM's."""
    found, unseen = {}, list(parts)
    while unseen:
        if id(thing := unseen.pop()) not in found:
            found[id(thing)] = thing
            module = type(thing).__module__
            is_plain = module in ("builtins", "collections") and not callable(thing)
            if is_plain or module.startswith("vllm._prefill"):
                unseen += gc.get_referents(thing)
    return found.values()
