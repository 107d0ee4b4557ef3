"""What vLLM's host-memory KV tier needs beside its size."""

import os
import shutil
from pathlib import Path

from patcher.errors import UserError
from patcher.serve.knobs.settings import Settings, Source
from patcher.serve.knobs.table import KV_OFFLOAD
from patcher.serve.launch.arguments import Arguments
from patcher.serve.launch.options import DATA_PARALLEL

SHARED_MEMORY = Path("/dev/shm")
_PREFIX_CACHING = "--enable-prefix-caching"
_GIB = 2**30


def fit_host_tier(settings: Settings, arguments: Arguments) -> list[str]:
    """The further arguments that the tier needs."""
    tier = settings.get(KV_OFFLOAD)
    # Whoever passes vLLM's flag itself gets what vLLM makes of it.
    if not tier or tier.source is Source.COMMAND_LINE:
        return []
    connector = arguments.json_object("--kv-transfer-config").get("kv_connector")
    if connector not in (None, "OffloadingConnector"):
        rival = f"the {connector} in --kv-transfer-config"
        if tier.explicit:
            raise UserError(f"{tier} would silently replace {rival}; remove one of them")
        settings.drop(tier, rival)
        return []
    ranks = arguments.value("--data-parallel-size-local") or str(settings.value(DATA_PARALLEL))
    _check_room(settings, float(tier.value) * (int(ranks) if ranks.isdecimal() else 1))
    if arguments.switch(_PREFIX_CACHING) is not None:
        return []
    # Older releases leave it off for hybrid models, and the tier then fails an assertion.
    return [_PREFIX_CACHING]


def _check_room(settings: Settings, gib: float) -> None:
    """Only warns: --print may run on another host, and older releases use no shared memory."""
    asked = f"{settings.get(KV_OFFLOAD)} takes {gib:g} GiB"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / _GIB
    if gib > memory:
        settings.warnings.append(f"{asked}, and this host has {memory:.1f} GiB; lower it")
    elif SHARED_MEMORY.is_dir() and gib > (free := shutil.disk_usage(SHARED_MEMORY).free / _GIB):
        settings.warnings.append(
            f"{asked}, which newer vLLM releases keep in {SHARED_MEMORY}, where {free:.1f} GiB "
            "is free; raise SHM_SIZE in Compose, --shm-size in Docker, or the volume's sizeLimit"
        )
