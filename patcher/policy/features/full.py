"""`adaptive` with every feature."""

from .holding import WithSessions
from .tenants import WithTenants


class FullAdaptive(WithSessions, WithTenants):
    pass
