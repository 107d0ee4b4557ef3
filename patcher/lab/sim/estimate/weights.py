"""A model's parameters, counted the ways that time and memory need."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from patcher.lab.sim.estimate import layers
from patcher.lab.sim.estimate.config import ModelConfig
from patcher.lab.sim.estimate.stack import Kind

_TYPICAL_DECODE_BATCH = 32


class Part(Enum):
    """What a checkpoint may store at a width of its own."""

    ATTENTION = auto()
    RECURRENT = auto()
    MLP = auto()
    SHARED_EXPERTS = auto()
    ROUTED_EXPERTS = auto()


@dataclass(frozen=True)
class Weights:
    in_layers: int
    per_token: int  # Of those in layers, the ones that multiply each token.
    per_step: float  # Of those in layers, the ones that a typical decode step reads.
    output_head: int
    embeddings: int  # 0 where tied to the output head.
    by_part: Mapping[Part, int] = field(default_factory=dict)
    routed_share: float = 0.0  # Of the routed experts, the share that one token reaches.

    @property
    def total(self) -> int:
        return self.in_layers + self.output_head + self.embeddings


def count_weights(config: ModelConfig, kinds: Counter[Kind]) -> Weights:
    parts = {
        Part.ATTENTION: kinds[Kind.ATTENTION] * layers.attention(config).weights
        + kinds[Kind.SLIDING] * layers.attention(config, sliding=True).weights
    }
    if kinds[Kind.RECURRENT]:
        parts[Part.RECURRENT] = kinds[Kind.RECURRENT] * layers.recurrent(config).weights
    if kinds[Kind.MLP]:
        parts[Part.MLP] = kinds[Kind.MLP] * layers.mlp_weights(config)
    routed, share = 0, 0.0
    if kinds[Kind.EXPERTS]:
        experts = layers.experts(config)
        routed = kinds[Kind.EXPERTS] * experts.count * experts.weights_each
        parts[Part.SHARED_EXPERTS] = kinds[Kind.EXPERTS] * experts.shared_weights
        parts[Part.ROUTED_EXPERTS] = routed
        share = experts.per_token / experts.count
    always, vocabulary = sum(parts.values()) - routed, config.count("vocab_size")
    head = vocabulary * layers.hidden_size(config)
    # Small Gemma models give every layer an embedding of its own.
    for_layers = config.count("hidden_size_per_layer_input", default=0) * kinds[Kind.MLP]
    return Weights(
        in_layers=always + routed,
        per_token=always + round(routed * share),
        per_step=always + routed * (1 - (1 - share) ** _TYPICAL_DECODE_BATCH),
        output_head=head,
        embeddings=(0 if config.get("tie_word_embeddings") else head) + vocabulary * for_layers,
        by_part=parts,
        routed_share=share,
    )
