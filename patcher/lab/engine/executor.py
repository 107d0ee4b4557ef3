"""A vLLM executor with no model: it describes a KV cache, and samples one fixed token."""

import dataclasses
from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput

from patcher.lab.engine.shape import ModelShape

SAMPLED_TOKEN = 7
_PLENTY_OF_MEMORY = 2**50
_OUTPUT_HAS_INDEX = any(f.name == "req_id_to_index" for f in dataclasses.fields(ModelRunnerOutput))


def model_output(request_ids: list[str], sampled: list[list[int]], **fields: Any) -> Any:
    if _OUTPUT_HAS_INDEX:
        fields["req_id_to_index"] = {name: index for index, name in enumerate(request_ids)}
    return ModelRunnerOutput(req_ids=request_ids, sampled_token_ids=sampled, **fields)


class NoModelExecutor(Executor):  # type: ignore[misc]
    shape = ModelShape()
    kv_bytes_per_token = 8
    supports_pp = True

    def _init_executor(self) -> None:
        """There are no workers to start."""

    def check_health(self) -> None:
        """Nothing can fail."""

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def collective_rpc(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        if method == "get_kv_connector_handshake_metadata":
            return []
        workers: int = self.parallel_config.world_size
        return [self._answer(method) for _ in range(workers)]

    def _answer(self, method: str) -> Any:
        match method:
            case "get_kv_cache_spec" | "get_kv_cache_layer_configs":
                return self._layers()
            case "determine_available_memory":
                return _PLENTY_OF_MEMORY
            case "get_supported_kv_cache_layouts":
                return ["LBNHC"]
            case "compile_or_warm_up_model":
                return SimpleNamespace(language_model=0.0, encoder=0.0)
            case "get_supported_tasks":
                return ("generate",)
            case "extensible_kv_cache_unsupported_reason":
                return "there is no device"
        return None

    def _layers(self) -> dict[str, Any]:
        shape = self.shape
        head_size = max(1, self.kv_bytes_per_token // 8)  # a key and a value, in float32
        heads = {"num_kv_heads": 1, "head_size": head_size, "dtype": torch.float32}
        attention = {"block_size": shape.block_size, **heads}
        # A state as large as an attention page, as vLLM arranges for real hybrid models.
        state = {
            "block_size": shape.block_size,
            "shapes": ((2 * head_size * shape.block_size,),),
            "dtypes": (torch.float32,),
        }
        if hasattr(specs, "KVCacheLayerConfig"):
            caching = self.cache_config.enable_prefix_caching
            layer = specs.KVCacheLayerConfig
            spec = specs.AttentionSpec(**attention)
            full = layer(managers.FullAttentionManager.config(), spec)
            sliding = layer(managers.SlidingWindowManager.config(sliding_window=shape.window), spec)
            mamba_manager = managers.MambaManager.config(enable_prefix_caching=caching)
            mamba = layer(mamba_manager, specs.MambaSpec(**state))
        else:
            full = specs.FullAttentionSpec(**attention)
            sliding = specs.SlidingWindowSpec(**attention, sliding_window=shape.window)
            mamba = specs.MambaSpec(**state, mamba_cache_mode="align")
        layers = {"layers.0.attention": full}
        if shape.window:
            layers |= {f"layers.{1 + n}.attention": sliding for n in range(shape.window_groups)}
        if shape.hybrid:
            layers[f"layers.{1 + shape.window_groups}.mamba"] = mamba
        return layers
