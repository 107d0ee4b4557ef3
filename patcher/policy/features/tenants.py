"""Shares the machine among tenants by weight.

Time is shared through the order: a tenant's requests have its account's tag in their rank, and
`accounts` moves that tag as the tenant is served. Sequences and KV room are shared by preempting a
tenant that has more than its share of them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from operator import attrgetter
from typing import Any

from ..adaptive import order
from ..adaptive.feature import Feature
from ..adaptive.planner import Adaptive
from ..adaptive.preemption import enough_room
from ..step.admission import RETRY_STEPS
from ..step.batch import PrefillBatch
from ..step.stats import StepRecord
from ..targets import tenant_label, tenant_of
from ..vllm_view.decodes import Decodes
from ..vllm_view.release import Request
from ..vllm_view.room import own_blocks
from ..vllm_view.state import Key, Rank, attempt_of, state_of, stretch_left
from .accounts import Account, Accounts

# Charging decodes walks every running request, so one step in this many pays for them all.
_CHARGE_DECODES_EVERY = 8
# A prompt counts this many times in its tenant's tag while it waits, and once when it is done.
# So the tenant stays first for as long again, and its prompts that share that prefix can read it
# before another tenant's evict it.
_LOOK_AHEAD = 2
_ACCOUNT = attrgetter("prefill_state.account")


class Tenants(Feature):
    def __init__(self, planner: Adaptive) -> None:
        self._planner, self._scheduler, self._model = planner, planner.scheduler, planner.model
        self._accounts = Accounts()
        self._charged_s: defaultdict[str, float] = defaultdict(float)
        self._steps = 0
        # Counting every request's blocks is slow, so for one prompt it is not redone in each step.
        self._counted_for, self._next_count = "", 0

    @staticmethod
    def is_wanted(planner: Adaptive) -> bool:
        return bool(planner.config.tenant_header)

    def on_reconfigured(self) -> None:
        """What was owed under other weights is void."""
        for account in self._accounts:
            account.served = account.level.clock
            self._move(account)

    def counters(self) -> dict[str, float]:
        return {f"tenant_work_seconds/{name}": s for name, s in self._charged_s.items()}

    # Under shedding.

    def rivals(self, request: Request, keys: dict[Request, Key]) -> dict[Request, Key]:
        """In the order that sharing will give them. Nobody is refused for a heavier tenant."""
        own = self._account(request)
        queued: defaultdict[Account, float] = defaultdict(float)
        for prompt in sorted(keys, key=keys.__getitem__):
            account = self._account(prompt)
            queued[account] += self._planner.work_left(prompt) / self._weight(account)
            keys[prompt] = (account.level.rank, queued[account], *keys[prompt][1:])
        heavier = {a for a in queued if a.level is own.level and self._load(a) > self._load(own)}
        # With no backlog of its own it is under its share, and none of their prompts counts.
        ahead = keys[request] if own.prompts else ()
        return {r: k for r, k in keys.items() if k < ahead or self._account(r) not in heavier}

    def can_make_room(self, request: Request) -> bool:
        blocks = stretch_left(request)[1] * self._planner.release.blocks_per_token
        return any(self._over_their_share(request, 0 if self._is_full else blocks))

    def on_refused(self, request: Request) -> None:
        """At once, or it would count against its tenant's next request."""
        self._accounts.remove(request.request_id)

    # Sharing time.

    def rank(self, request: Request, rank: Rank) -> Rank:
        account = state_of(request).account = self._accounts.enter(
            request, rank, tenant_of(request)
        )
        return account.rank

    def on_queued(self, request: Request, is_new: bool, now: float) -> None:
        account = self._account(request)
        if request.is_prefill_chunk or request.status.name != "RUNNING":
            if not account.prompts:
                self._set_deadline(account, request, now)
            account.add_prompt(request, self._ahead_s(request), self._weight(account))
            self._move(account)

    def before_step(self) -> None:
        for account in self._accounts.newly_overdue(self._planner.now):
            self._move(account)

    def before_admission(self, batch: PrefillBatch) -> None:
        """Moves a tenant whose prompt ends in this step, or it would start the next too soon."""
        if not batch.finished:
            return
        last = batch.finished[-1].request
        account = self._account(last)
        is_shared = len(account.prompts) > 1 and len(account.level.accounts) > 1
        next_up = self._planner.queue.first_of(account.rank) if is_shared else []
        # A prompt that shares half of this one will be shorter than it seems, so it may follow.
        half = slice(middle := len(last.block_hashes) // 2, middle + 1)
        if any(r.block_hashes[half] == last.block_hashes[half] for r in next_up):
            return
        account.overdue_at = None
        if next_up:
            own = (chunk for chunk in batch.finished if chunk.request in account.prompts)
            done_s = sum([self._model.price.of(chunk.start, chunk.left) for chunk in own])
            account.next_prompt_s = done_s + min(map(self._ahead_s, next_up))
            self._move(account)

    def on_scheduled(self, output: Any, step: StepRecord | None) -> None:
        for request_id in output.finished_req_ids:
            self._accounts.remove_if_finished(request_id)
        if step:
            self._charge_prompts(step)
        if output.total_num_scheduled_tokens:
            self._steps += 1
            if self._steps % _CHARGE_DECODES_EVERY == 0:
                self._charge_decodes(output.num_scheduled_tokens, step)

    def _charge_prompts(self, step: StepRecord) -> None:
        work_s: defaultdict[Account, float] = defaultdict(float)
        ended = set()
        for request, start, tokens in step.chunks:
            work_s[account := self._account(request)] += self._model.price.of(start, tokens)
            if not request.is_prefill_chunk:
                account.prompts.discard(request)
                ended.add(account)
        for account, seconds in work_s.items():
            account.charge_prompts(seconds, self._weight(account))
            self._count(account, seconds)
            if account.prompts:
                started = (request for request in step.partial if request in account.prompts)
                next_up = (*started, *self._planner.queue.first_of(account.rank))
                next_s = min(map(self._ahead_s, next_up), default=0.0)
                if account in ended and next_up and not account.stays_first:
                    self._set_deadline(account, next_up[0], self._planner.now)
                # A new price must not send a started prompt behind those queued at the old one.
                rest_s = 0.0 if account in ended else account.next_prompt_s - _LOOK_AHEAD * seconds
                account.next_prompt_s = rest_s if 0 < rest_s < next_s else next_s
                self._move(account)

    def _charge_decodes(self, scheduled: dict[str, int], step: StepRecord | None) -> None:
        per_token, per_context = map(self._model.for_decodes, (Decodes(1), Decodes(0, 1)))
        prompts = {chunk[0] for chunk in step.chunks} if step else ()
        work_s: defaultdict[Account, float] = defaultdict(float)
        for request in self._scheduler.running:
            if (tokens := scheduled.get(request.request_id)) and request not in prompts:
                seconds = per_token * tokens + per_context * request.num_computed_tokens
                work_s[self._account(request)] += _CHARGE_DECODES_EVERY * seconds
        for account, seconds in work_s.items():
            self._count(account, seconds)
            if step:  # With no prompt waiting, the decodes took time from nobody.
                account.charge_decodes(seconds, self._weight(account))
            if account.prompts:
                self._move(account)

    def _set_deadline(self, account: Account, request: Request, now: float) -> None:
        """Among many tenants a share is so small that a long prompt would wait out an overload.

        So a tenant's next prompt has the deadline of one that is alone, whatever its target.
        """
        wait = replace(state_of(request).wait, since=now, behind=0.0)
        order.set_times(wait, self._planner.price)
        self._accounts.set_deadline(account, wait.deadline)

    def _move(self, account: Account) -> None:
        """Brings its tag up to date, and with it the place of all its requests in the queue."""
        tag = account.served + account.next_prompt_s / self._weight(account)
        if account.overdue_at is not None:
            tag = account.overdue_at
        if tag != account.tag[0]:
            with self._planner.queue.moving(account.rank):
                account.tag[0] = tag

    # Sharing sequences and KV room.

    def in_the_way(self, blocked: Sequence[Request], lacks_sequence: bool) -> list[Request]:
        first = min(blocked, key=lambda request: self._planner.position(request).key)
        if first not in self._planner.queue:
            return []
        if lacks_sequence:  # One victim, unless a request has ended since.
            victims = list(islice(self._over_their_share(first, 0), self._is_full))
        elif self._steps >= self._next_count or first.request_id != self._counted_for:
            self._counted_for, self._next_count = first.request_id, self._steps + RETRY_STEPS
            candidates = self._over_their_share(first, attempt_of(first).lacked_blocks)
            victims = enough_room(self._scheduler, first, candidates)
        else:
            return []
        if victims:
            # It goes before them for one step, or they would take the room back.
            own, soonest = self._account(first), min([self._account(r).served for r in victims])
            own.next_prompt_s = min(own.next_prompt_s, (soonest - own.served) * self._weight(own))
            self._move(own)
            self._next_count = 0
        return victims

    def _over_their_share(self, request: Request, blocks: float) -> Iterator[Request]:
        """Who may be preempted for that many blocks, or for a sequence if `blocks` is 0.

        A tenant yields only while it would still have more for its weight than the request's
        tenant. Otherwise two tenants would take the same room from each other for ever.
        """
        own, running = self._account(request), self._scheduler.running
        if len(own.level.accounts) < 2:
            return
        owners = list(map(_ACCOUNT, running))
        rivals = [a for a, count in Counter(owners).items() if count > 1 and a.level is own.level]
        if not rivals:
            return
        parts: dict[Account, list[tuple[Request, float]]] = {a: [] for a in (own, *rivals)}
        shares = dict.fromkeys(parts, 0.0)
        for other, account in zip(running, owners, strict=True):
            if account in parts:
                amount = own_blocks(self._scheduler, other) if blocks else 1
                parts[account].append((other, share := amount / self._weight(account)))
                shares[account] += share
        wanted = shares.pop(own) + (blocks or 1) / self._weight(own)
        while shares:
            account = max(shares, key=shares.__getitem__)
            victim, share = parts[account].pop()  # The latest to start has the least to lose.
            shares[account] -= share
            if shares[account] < wanted or not parts[account]:
                del shares[account]
            else:
                yield victim

    @property
    def _is_full(self) -> bool:
        return len(self._scheduler.running) >= self._planner.release.max_sequences

    def _account(self, request: Request) -> Account:
        if (state := state_of(request)).account is None:
            self._planner.rank(request)
        account: Account = state.account
        return account

    def _weight(self, account: Account) -> float:
        return self._planner.config.tenant_weights.get(account.tenant, 1.0)

    def _load(self, account: Account) -> float:
        return account.requests / self._weight(account)

    def _ahead_s(self, request: Request) -> float:
        return _LOOK_AHEAD * self._model.price.of(*stretch_left(request))

    def _count(self, account: Account, seconds: float) -> None:
        self._charged_s[tenant_label(account.tenant, self._planner.config)] += seconds
