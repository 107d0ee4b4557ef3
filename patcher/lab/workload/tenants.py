"""Tenants' names, and the few groups in which a report shows any number of them."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Protocol, TypeVar

from patcher.lab.workload.readers.fields import RowError
from patcher.policy.values import LONGEST_TENANT

NO_TENANT, OTHER_TENANTS = "(none)", "(others)"
MOST_SHOWN = 10


class _HasTenant(Protocol):
    @property
    def tenant(self) -> str | None: ...


_Request = TypeVar("_Request", bound=_HasTenant)


def tenant_name(value: object) -> str:
    """A name that a header and a table can carry. The message omits it, in case it is a key."""
    name = str(value).strip() if isinstance(value, str | int) else ""
    is_text = name.isprintable() and 0 < len(name.encode()) <= LONGEST_TENANT
    if not is_text or name in (NO_TENANT, OTHER_TENANTS):
        raise RowError(f"tenant: expected a printable name of up to {LONGEST_TENANT} bytes")
    return name


class Aliases:
    """A log's id may be an API key, and nothing tells which are. Only those `named` are kept."""

    def __init__(self, named: Collection[str]) -> None:
        self._named = named
        self.given: dict[str, str] = {}

    def name(self, logged: object) -> str:
        text = str(logged).strip()
        if text in self._named:
            return text
        return text and self.given.setdefault(text, f"unnamed-{len(self.given) + 1}")


def count_tenants(requests: Sequence[_HasTenant]) -> int:
    return len({request.tenant for request in requests} - {None})


def by_tenant(requests: Sequence[_Request]) -> dict[str, list[_Request]]:
    """The busiest tenants, then all others as one, then requests without. Empty if none has one."""
    counts = Counter(request.tenant for request in requests if request.tenant)
    if not counts:
        return {}
    busiest = sorted(counts, key=lambda name: (-counts[name], name))[:MOST_SHOWN]
    groups: dict[str, list[_Request]] = {name: [] for name in (*busiest, OTHER_TENANTS, NO_TENANT)}
    for request in requests:
        groups.get(request.tenant or NO_TENANT, groups[OTHER_TENANTS]).append(request)
    return {name: group for name, group in groups.items() if group}
