"""A model's parameters, counted the ways that time and memory need."""

from collections import Counter
from dataclasses import dataclass

from patcher.sim.estimate import layers
from patcher.sim.estimate.config import ModelConfig
from patcher.sim.estimate.stack import Kind

# A step reads only the experts that its tokens reach, and one coefficient must serve all steps.
_TYPICAL_DECODE_BATCH = 32


@dataclass(frozen=True)
class Weights:
    in_layers: int
    per_token: int  # Of those in layers, the ones that multiply each token.
    per_step: float  # Of those in layers, the ones that a step reads.
    output_head: int
    embeddings: int  # 0 where tied to the output head.

    @property
    def total(self) -> int:
        return self.in_layers + self.output_head + self.embeddings


def count_weights(config: ModelConfig, kinds: Counter[Kind]) -> Weights:
    always = (kinds[Kind.ATTENTION] + kinds[Kind.SLIDING]) * layers.attention(config).weights
    if kinds[Kind.RECURRENT]:
        always += kinds[Kind.RECURRENT] * layers.recurrent(config).weights
    if kinds[Kind.MLP]:
        always += kinds[Kind.MLP] * layers.mlp_weights(config)
    routed, share = 0, 0.0
    if kinds[Kind.EXPERTS]:
        experts = layers.experts(config)
        always += kinds[Kind.EXPERTS] * experts.shared_weights
        routed = kinds[Kind.EXPERTS] * experts.count * experts.weights_each
        share = experts.per_token / experts.count
    reached = 1 - (1 - share) ** _TYPICAL_DECODE_BATCH
    head = config.count("vocab_size") * layers.hidden_size(config)
    return Weights(
        in_layers=always + routed,
        per_token=always + round(routed * share),
        per_step=always + routed * reached,
        output_head=head,
        embeddings=0 if config.get("tie_word_embeddings") else head,
    )
