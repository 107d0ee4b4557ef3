"""A vLLM platform with no device. Importing this module imports vLLM."""

from typing import Any

import torch
import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum


class NoDevicePlatform(Platform):  # type: ignore[misc]
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"

    @property
    def supported_dtypes(self) -> list[Any]:
        return [torch.float16, torch.bfloat16, torch.float32]

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "no device"

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        """So that vLLM derives its capture sizes as it does on a GPU."""
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def import_kernels(cls) -> None:
        """There are none."""

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.parallel_config.worker_cls = "none"


def install() -> None:
    """Must run before anything asks vLLM for its platform, or it would look for a GPU."""
    vllm.platforms._current_platform = NoDevicePlatform()
