"""What the scheduler can see of a model. Needs no vLLM."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from patcher.lab.engine.wheels import cache_folder, cached

VOCABULARY_SIZE = 32_000
LONGEST_MODEL = 2**24
DraftMethod = Literal["eagle", "mtp", "multi-module-mtp", "ngram"]
DRAFT_METHODS = get_args(DraftMethod)
MOST_DRAFT_TOKENS = 64


@dataclass(frozen=True)
class ModelShape:
    max_model_len: int = 131_072
    kv_tokens: int = 420_000
    block_size: int = 16
    # Adds a Mamba layer whose state is cached at block ends, so chunks must be whole blocks.
    hybrid: bool = False
    # Adds a sliding-window layer.
    window: int | None = None
    # So many of them for each full layer. Each is a KV cache group, with blocks of its own.
    window_groups: int = 1
    # Speculative decoding: a draft's length, the share of drafted tokens that are accepted, and the
    # share of steps that have a draft, which is below 1 where n-grams find no match.
    draft_method: DraftMethod = "eagle"
    draft_tokens: int = 0
    draft_acceptance: float = 0.0
    draft_share: float = 1.0

    @property
    def kv_blocks(self) -> int:
        return self.kv_tokens // self.block_size + 1  # vLLM keeps one block as its null block


def model_folder() -> Path:
    """A config.json that vLLM accepts as a model. No weights are ever loaded."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_hidden_layers": 4,
        "max_position_embeddings": LONGEST_MODEL,
        "vocab_size": VOCABULARY_SIZE,
        "torch_dtype": "float16",
    }
    return cached("model", lambda folder: (folder / "config.json").write_text(json.dumps(config)))


def engine_environment() -> dict[str, str]:
    """Keeps vLLM off the network and out of the user's own vLLM cache."""
    return {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CACHE_ROOT": str(cache_folder() / "vllm"),
    }
