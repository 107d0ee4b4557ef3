"""`adaptive` with every feature."""

from .holding import WithSessions
from .shares import WithShares
from .shedding import WithShedding


class FullAdaptive(WithSessions, WithShedding, WithShares):
    pass
