"""Every feature, in the order in which their hooks are called."""

from .classes import Classes
from .decode_node import DecodeNode
from .lock_step import LockStep
from .sessions import Sessions
from .shedding import Shedding
from .tenants import Tenants
from .ttft_targets import TtftTargets

FEATURES = (
    Classes,
    TtftTargets,
    Tenants,
    Sessions,
    Shedding,
    LockStep,
    DecodeNode,
)
