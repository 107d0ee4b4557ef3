"""What a recording or the log may say of a tenant, whose id may be a key."""

import hashlib
from collections.abc import Container
from typing import Any

from ..values import TENANT
from .header import secret
from .layout import ID_BYTES


def shown_tenant(extra_args: dict[str, Any] | None, named: Container[str] | None) -> str | None:
    """`named` is None on a server without a tenant header, where the body could claim any."""
    tenant = (extra_args or {}).get(TENANT)
    if named is None or not tenant or not isinstance(tenant, str):
        return None
    if tenant in named:
        return tenant
    key = hashlib.blake2s(secret(), person=b"tenant").digest()
    text = tenant.encode(errors="surrogatepass")
    return f"unnamed-{hashlib.blake2s(text, key=key, digest_size=ID_BYTES).hexdigest()}"
