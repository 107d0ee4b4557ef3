"""Shares the machine among tenants, by the means that flex work uses: a rank, and preemption.

Flex work ranks last for good. A tenant's rank moves with what it has had: see `accounts`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from ..step.stats import StepRecord
from ..values import UNNAMED_TENANTS
from ..vllm_view.decodes import Decodes
from ..vllm_view.release import Request
from ..vllm_view.state import Key, state_of
from .accounts import Account, Accounts
from .shares import WithShares
from .shedding import WithShedding
from .targets import tenant_of

_CHARGE_DECODES_EVERY = 8


class WithTenants(WithShedding, WithShares):
    _steps = 0

    @cached_property
    def _accounts(self) -> Accounts:
        return Accounts()

    @cached_property
    def _charged(self) -> defaultdict[str, float]:
        return defaultdict(float)

    def on_queued(self, request: Request, is_new: bool, now: float) -> None:
        super().on_queued(request, is_new, now)
        is_decoding = request.status.name == "RUNNING" and not request.is_prefill_chunk
        if self.config.tenant_header and not is_decoding:
            account = self._account(request)
            account.add_prompt(request, self._work_left(request))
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

    def _move(self, account: Account) -> None:
        turn = account.served + account.next_prompt_s / self._weight(account)
        if turn != account.turn[0]:
            with self.queue.moving(account.rank):
                account.turn[0] = turn

    def _charge_prompts(self, step: StepRecord) -> None:
        work_s: defaultdict[Account, float] = defaultdict(float)
        for request, start, tokens in step.chunks:
            work_s[account := self._account(request)] += self._price.of(start, tokens)
            if not request.is_prefill_chunk:
                account.prompts.discard(request)
        for account, seconds in work_s.items():
            account.charge_prompts(seconds, self._weight(account))
            self._count(account, seconds)
            if account.prompts:
                started = (request for request in step.partial if request in account.prompts)
                next_up = (*started, *self.queue.first_of(account.rank))
                account.next_prompt_s = min(map(self._work_left, next_up), default=0.0)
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
            account.charge_decodes(seconds, self._weight(account))
            self._count(account, seconds)
            if account.prompts:
                self._move(account)

    def _count(self, account: Account, seconds: float) -> None:
        is_named = account.tenant in self.config.tenant_weights
        self._charged[account.tenant if is_named else UNNAMED_TENANTS] += seconds

    def _may_preempt(self) -> bool:
        return bool(self.config.tenant_header) or super()._may_preempt()

    def _in_the_way(self, blocked: Sequence[Request], lacks_sequence: bool) -> list[Request]:
        if (lower := super()._in_the_way(blocked, lacks_sequence)) or not self.config.tenant_header:
            return lower
        first = min(blocked, key=lambda request: self.position(request).key)
        if first not in self.queue:
            return []
        if lacks_sequence:
            # One may have ended since.
            is_full = len(self._scheduler.running) >= self._release.max_sequences
            return list(islice(self._over_their_share(first, by_tokens=False), is_full))
        return self._enough_room(first, self._over_their_share(first, by_tokens=True))

    def _over_their_share(self, request: Request, by_tokens: bool) -> Iterator[Request]:
        """Running requests, each of whose tenants would still hold more for its weight without it.

        So no two tenants take the same room from each other by turns.
        """
        own, running = self._account(request), self._scheduler.running
        if len(own.level.accounts) < 2:
            return
        counts = Counter(map(self._account, running))
        rivals = [a for a, count in counts.items() if count > 1 and a.level is own.level]
        if not rivals:
            return
        held: dict[Account, list[Request]] = {account: [] for account in (own, *rivals)}
        for other in running:
            held.get(self._account(other), []).append(other)

        def share(requests: list[Request], account: Account) -> float:
            amount = sum([r.num_tokens for r in requests]) if by_tokens else len(requests)
            return amount / self._weight(account)

        wanted = share([*held.pop(own), request], own)
        while held:
            account = max(held, key=lambda account: share(held[account], account))
            # The latest to start has the least to lose.
            if share(held[account][:-1], account) >= wanted:
                yield held[account].pop()
            else:
                del held[account]

    def _rivals(self, request: Request, others: list[Request]) -> dict[Request, Key]:
        """As turns would interleave them, less what other tenants have queued beyond its own."""
        keys = super()._rivals(request, others)
        if not self.config.tenant_header:
            return keys
        own = self._account(request)
        queued: defaultdict[Account, float] = defaultdict(float)
        before = {}
        for prompt in sorted(keys, key=keys.__getitem__):
            account = self._account(prompt)
            before[prompt] = queued[account]
            queued[account] += self._work_left(prompt) / self._weight(account)
            keys[prompt] = (account.level.rank, queued[account], *keys[prompt][1:])
        return {
            prompt: key
            for prompt, key in keys.items()
            if before[prompt] < queued[own] or self._account(prompt).level is not own.level
        }

    def _places_lacking(self, waiting: list[Request], partial: list[Request]) -> int:
        lacking = super()._places_lacking(waiting, partial)
        if lacking and self.config.tenant_header:
            by_tokens = len(self._scheduler.running) < self._release.max_sequences
            return 0 if any(self._over_their_share(waiting[-1], by_tokens)) else lacking
        return lacking
