"""Shares the machine among tenants, by the means that flex work uses: a rank, and preemption.

Flex work ranks last for good. A tenant's rank moves with what it has had: see `accounts`.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from operator import attrgetter
from typing import Any

from ..adaptive import order
from ..step.admission import RETRY_STEPS, Admission
from ..step.batch import PrefillBatch
from ..step.stats import StepRecord
from ..targets import tenant_label, tenant_of
from ..vllm_view.chunk import Chunk
from ..vllm_view.decodes import Decodes
from ..vllm_view.release import Request
from ..vllm_view.room import own_blocks
from ..vllm_view.state import Key, attempt_of, state_of, stretch_left
from .accounts import Account, Accounts
from .classes import WithShares
from .shedding import WithShedding

_CHARGE_DECODES_EVERY = 8
# A prompt's work puts its turn off this many times as far. So its tenant keeps the turn for as
# long again, for the prompts that read its prefix before another's can evict it.
_LOOK_AHEAD = 2
_ACCOUNT = attrgetter("prefill_state.account")


class WithTenants(WithShedding, WithShares):
    _steps = _next_weighing = 0
    # Weighing every request's blocks is slow, so it is not redone for one prompt in each step.
    _weighed = ""

    @cached_property
    def _accounts(self) -> Accounts:
        return Accounts()

    @cached_property
    def _charged(self) -> defaultdict[str, float]:
        return defaultdict(float)

    def on_queued(self, request: Request, is_new: bool, now: float) -> None:
        super().on_queued(request, is_new, now)
        account = self.config.tenant_header and self._account(request)
        if account and (request.is_prefill_chunk or request.status.name != "RUNNING"):
            if not account.prompts:
                self._promise_a_turn(account, request, now)
            account.add_prompt(request, self._ahead_s(request), self._weight(account))
            self._move(account)

    def on_reconfigured(self) -> None:
        """What was owed under other weights is void."""
        for account in self._accounts:
            account.served = account.level.clock
            self._move(account)

    def on_scheduled(self, output: Any, step: StepRecord | None) -> None:
        super().on_scheduled(output, step)
        if not self.config.tenant_header:
            return
        for request_id in output.finished_req_ids:
            self._accounts.leave(request_id)
        if step:
            self._charge_prompts(step)
        if output.total_num_scheduled_tokens:
            self._steps += 1
            if self._steps % _CHARGE_DECODES_EVERY == 0:
                self._charge_decodes(output.num_scheduled_tokens, step)

    def before_step(self) -> tuple[Collection[Request], list[Request]]:
        if self.config.tenant_header:
            for account in self._accounts.newly_overdue(self.now):
                self._move(account)
        return super().before_step()

    def refusal(self, request: Request) -> float | None:
        seconds = super().refusal(request)
        if seconds is not None:
            # At once, or it would count against its tenant's next request.
            self._accounts.remove(request.request_id)
        return seconds

    def counters(self) -> dict[str, float]:
        usual = super().counters()
        return usual | {f"tenant_work_seconds/{name}": s for name, s in self._charged.items()}

    def _account(self, request: Request) -> Account:
        state = state_of(request)
        if state.account is None:
            state.account = self._accounts.enter(request, self._rank(request), tenant_of(request))
        account: Account = state.account
        return account

    def _weight(self, account: Account) -> float:
        return self.config.tenant_weights.get(account.tenant, 1.0)

    def _key(self, request: Request, work_s: float) -> Key:
        key = super()._key(request, work_s)
        return (self._account(request).rank, *key[1:]) if self.config.tenant_header else key

    def _ahead_s(self, request: Request) -> float:
        return _LOOK_AHEAD * self._model.price.of(*stretch_left(request))

    def _promise_a_turn(self, account: Account, request: Request, now: float) -> None:
        """Among many tenants a share is so small that a long prompt would wait out an overload.

        So a tenant's next prompt has the deadline of one that is alone, whatever its target.
        """
        wait = replace(state_of(request).wait, since=now, behind=0.0)
        order.set_times(wait, self._price)
        self._accounts.promise(account, wait.deadline)

    def _move(self, account: Account) -> None:
        turn = account.served + account.next_prompt_s / self._weight(account)
        if account.overdue_at is not None:
            turn = account.overdue_at
        if turn != account.turn[0]:
            with self.queue.moving(account.rank):
                account.turn[0] = turn

    def _admit_next(
        self, batch: PrefillBatch, admission: Admission, before: Key | None
    ) -> Chunk | None:
        """A tenant's turn ends with its prompt, or it would start another and leave it waiting."""
        if self.config.tenant_header and batch.finished:
            last, price = batch.finished[-1].request, self._model.price
            account = self._account(last)
            account.overdue_at = None
            is_shared = len(account.prompts) > 1 and len(account.level.accounts) > 1
            next_up = self.queue.first_of(account.rank) if is_shared else []
            # One that reads this prompt's prefix is shorter than it yet seems.
            half = slice(middle := len(last.block_hashes) // 2, middle + 1)
            if next_up and all(r.block_hashes[half] != last.block_hashes[half] for r in next_up):
                own = (chunk for chunk in batch.finished if chunk.request in account.prompts)
                done_s = sum([price.of(chunk.start, chunk.left) for chunk in own])
                next_s = min(map(self._ahead_s, next_up))
                account.next_prompt_s = done_s + next_s
                self._move(account)
        return super()._admit_next(batch, admission, before)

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
                next_up = (*started, *self.queue.first_of(account.rank))
                next_s = min(map(self._ahead_s, next_up), default=0.0)
                if account in ended and next_up:
                    self._promise_a_turn(account, next_up[0], self.now)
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
            if step:  # or nobody had a prompt to lose by it
                account.charge_decodes(seconds, self._weight(account))
            if account.prompts:
                self._move(account)

    def _count(self, account: Account, seconds: float) -> None:
        self._charged[tenant_label(account.tenant, self.config)] += seconds

    def _may_preempt(self) -> bool:
        return bool(self.config.tenant_header) or super()._may_preempt()

    def _in_the_way(self, blocked: Sequence[Request], lacks_sequence: bool) -> list[Request]:
        if (lower := super()._in_the_way(blocked, lacks_sequence)) or not self.config.tenant_header:
            return lower
        first = min(blocked, key=lambda request: self.position(request).key)
        if first not in self.queue:
            return []
        if lacks_sequence:  # unless one has ended since
            victims = list(islice(self._over_their_share(first, 0), self._is_full))
        elif self._steps >= self._next_weighing or first.request_id != self._weighed:
            self._weighed, self._next_weighing = first.request_id, self._steps + RETRY_STEPS
            blocks = attempt_of(first).lacked_blocks
            victims = self._enough_room(first, self._over_their_share(first, blocks))
        else:
            return []
        if victims:
            # It goes before them for one step, or they would take the room back.
            own, soonest = self._account(first), min([self._account(r).served for r in victims])
            own.next_prompt_s = min(own.next_prompt_s, (soonest - own.served) * self._weight(own))
            self._move(own)
            self._next_weighing = 0
        return victims

    @property
    def _is_full(self) -> bool:
        return bool(len(self._scheduler.running) >= self._release.max_sequences)

    def _over_their_share(self, request: Request, blocks: float) -> Iterator[Request]:
        """Who yields if it lacks that many blocks, or with none a sequence.

        A tenant yields while it would still hold more for its weight, so that no two take the
        same room from each other by turns.
        """
        own, running = self._account(request), self._scheduler.running
        if len(own.level.accounts) < 2:
            return
        owners = list(map(_ACCOUNT, running))
        rivals = [a for a, count in Counter(owners).items() if count > 1 and a.level is own.level]
        if not rivals:
            return
        held: dict[Account, list[tuple[Request, float]]] = {a: [] for a in (own, *rivals)}
        shares = dict.fromkeys(held, 0.0)
        for other, account in zip(running, owners, strict=True):
            if account in held:
                amount = own_blocks(self._scheduler, other) if blocks else 1
                held[account].append((other, share := amount / self._weight(account)))
                shares[account] += share
        wanted = shares.pop(own) + (blocks or 1) / self._weight(own)
        while shares:
            account = max(shares, key=shares.__getitem__)
            victim, share = held[account].pop()  # the latest to start has the least to lose
            shares[account] -= share
            if shares[account] < wanted or not held[account]:
                del shares[account]
            else:
                yield victim

    def _rivals(self, request: Request, others: list[Request]) -> dict[Request, Key]:
        """As turns would interleave them. Nobody is refused for a tenant that has more here."""
        keys = super()._rivals(request, others)
        if not self.config.tenant_header:
            return keys
        own = self._account(request)
        queued: defaultdict[Account, float] = defaultdict(float)
        for prompt in sorted(keys, key=keys.__getitem__):
            account = self._account(prompt)
            queued[account] += self._work_left(prompt) / self._weight(account)
            keys[prompt] = (account.level.rank, queued[account], *keys[prompt][1:])
        more = {a for a in queued if a.level is own.level and self._load(a) > self._load(own)}
        # With no backlog of its own it is under its share, and is judged as if those were not here.
        ahead = keys[request] if own.prompts else ()
        return {r: k for r, k in keys.items() if k < ahead or self._account(r) not in more}

    def _load(self, account: Account) -> float:
        return account.requests / self._weight(account)

    def _places_lacking(self, waiting: list[Request], partial: list[Request]) -> int:
        lacking = super()._places_lacking(waiting, partial)
        if lacking and self.config.tenant_header:
            new = waiting[-1]
            blocks = 0 if self._is_full else stretch_left(new)[1] * self._release.blocks_per_token
            return 0 if any(self._over_their_share(new, blocks)) else lacking
        return lacking
