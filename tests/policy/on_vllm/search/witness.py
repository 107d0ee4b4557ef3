"""What vLLM did in one step, as seen in vLLM's state and never in the policy's."""

from vllm.v1.core.sched.interface import PauseState


class Witness:
    """Its fields describe the last step that it scheduled."""

    def __init__(self, server):
        self.server, self.scheduler = server, server.scheduler
        self._manager = self.scheduler.kv_cache_manager
        # The policy does not look up a waiting prompt's hit in every step.
        self.least_hit = {}
        self.most_hit = {}
        self.arrived_s = {}
        self._forget_calls()
        self._watch_allocations()
        if self.scheduler.connector:
            self._watch_connector()
        self._watch_encoder()

    def schedule(self, throttled, budget):
        server, scheduler = self.server, self.scheduler
        self.now = server.now
        self.was_idle = not any(batch.tokens for batch in server.in_flight)
        self.was_running = list(scheduler.running)
        self.decodes = [r for r in self.was_running if not r.is_prefill_chunk]
        self.due = {r: tokens for r in self.decodes if (tokens := self._tokens_due(r))}
        # The prompts, running or waiting, and where each would go on from.
        self.prompts = {
            r: self.hit(r)
            for r in scheduler.requests.values()
            if not r.is_finished() and r not in self.decodes
        }
        self.was_waiting = [r for r in self.prompts if r not in self.was_running]
        for request, start in self.prompts.items():
            earlier = self.least_hit.get(request, start) if request in self.was_waiting else start
            self.least_hit[request] = min(start, earlier)
            self.most_hit[request] = max(start, self.most_hit.get(request, 0))
        for request in self.prompts:
            self.arrived_s.setdefault(request, self.now)
        self.draining = scheduler.pause_state != PauseState.UNPAUSED
        # vLLM ignores the throttle when nobody decodes, and while prompts are piling up.
        self.throttled = bool(throttled and self.decodes and not scheduler.prefill_capacity_bound)
        # Their blocks stay taken until a copy to or from the host tier has ended.
        self.lingering = [r for r in scheduler.requests.values() if r.is_finished()]
        self.free_before = server.free_blocks()
        self._forget_calls()

        batch = server.schedule(throttled)

        self.seconds = server.durations[-1]
        self.tokens = {server.requests[name]: count for name, count in batch.tokens.items()}
        self.starts = dict(zip(self.tokens, batch.context, strict=True))
        self.chunks = {r: count for r, count in self.tokens.items() if r not in self.decodes}
        self.admitted = [r for r in self.chunks if r not in self.was_running]
        self.waiting = [r for r in self.was_waiting if r not in self.chunks]
        self.preempted = [r for r in self.was_running if r.status.name == "PREEMPTED"]
        self.partial = [r for r in scheduler.running if r.is_prefill_chunk]
        self.least_hit |= dict.fromkeys(self.preempted, 0)
        self.idle = budget - batch.total

    def hit(self, request):
        if request.num_computed_tokens or not self._manager.enable_caching:
            return request.num_computed_tokens
        find = self._manager.coordinator.find_longest_cache_hit
        return find(request.block_hashes, request.num_tokens - 1)[1]

    def _tokens_due(self, request):
        """Its next token and its drafts. None while that, or its last, is still in flight."""
        scheduler, in_flight = self.scheduler, request.num_output_placeholders
        settled = request.num_computed_tokens - in_flight
        if request.next_decode_eligible_step > scheduler.current_step + 1 or (
            in_flight and settled + 2 >= request.num_prompt_tokens + request.max_tokens
        ):
            return 0
        room = scheduler.max_model_len - 1 - request.num_computed_tokens
        return max(0, min(request.num_tokens_with_spec - settled, room))

    def _forget_calls(self):
        # Those that vLLM found no blocks for, or cut at a junction, or that a connector put off.
        self.refused, self.cut_at_junction, self.put_off = [], [], []
        self.stopped_at_an_image = []
        self.blocks_taken = {}

    def _watch_allocations(self):
        manager, allocate = self._manager, self._manager.allocate_slots

        def watched(request, tokens, *arguments, **keywords):
            free = self.server.free_blocks()
            blocks = allocate(request, tokens, *arguments, **keywords)
            self.blocks_taken[request] = free - self.server.free_blocks()
            if blocks is None:
                self.refused.append(request)
            elif not request.num_computed_tokens:
                end = tokens + keywords.get("num_new_computed_tokens", 0)
                # Older releases leave the junction on the coordinator, and not on the request.
                older = getattr(manager.coordinator, "num_uncached_common_prefix_tokens", None)
                if tokens == older or end == getattr(request, "shared_prefix_boundary", None):
                    self.cut_at_junction.append(request)
            return blocks

        manager.allocate_slots = watched

    def _watch_encoder(self):
        fit_images = self.scheduler._try_schedule_encoder_inputs

        def watched(request, computed, tokens, *arguments, **keywords):
            answer = fit_images(request, computed, tokens, *arguments, **keywords)
            if tokens and not answer[1]:
                self.stopped_at_an_image.append(request)
            return answer

        self.scheduler._try_schedule_encoder_inputs = watched

    def _watch_connector(self):
        connector = self.scheduler.connector
        look_up = connector.get_num_new_matched_tokens

        def watched(request, computed):
            answer = look_up(request, computed)
            if answer[0] is None:
                self.put_off.append(request)
            return answer

        connector.get_num_new_matched_tokens = watched
