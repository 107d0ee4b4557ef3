"""Speculative decoding with no model: vLLM's configuration for it, and drafts accepted by lot."""

from random import Random
from typing import Any

from vllm.v1.outputs import DraftTokenIds

from patcher.lab.engine.executor import SAMPLED_TOKEN
from patcher.lab.engine.shape import ModelShape, model_folder


def drafter_arguments(shape: ModelShape, is_async: bool) -> dict[str, Any]:
    if not shape.draft_tokens:
        return {}
    config: dict[str, Any] = {"num_speculative_tokens": shape.draft_tokens}
    if shape.draft_method == "ngram":  # Only its GPU variant allows async scheduling.
        config |= {"method": "ngram_gpu" if is_async else "ngram", "prompt_lookup_max": 4}
    else:
        config |= {"method": "eagle", "model": str(model_folder())}
    return {"speculative_config": config}


def turn_into_mtp(shape: ModelShape, speculative_config: Any) -> None:
    """vLLM would set these from a real MTP model's config.json."""
    modules = shape.draft_tokens if shape.draft_method == "multi-module-mtp" else 1
    speculative_config.method = "mtp"
    draft = speculative_config.draft_model_config.hf_config
    draft.n_predict = draft.num_nextn_predict_layers = modules


class Drafter:
    def __init__(self, shape: ModelShape, scheduler: Any) -> None:
        self._shape, self._scheduler, self._random = shape, scheduler, Random(0)

    def accept(self, output: Any, sampled: list[list[int]]) -> None:
        """Adds the accepted drafts to each request's sampled token."""
        drafts, lot = output.scheduled_spec_decode_tokens, self._random.random
        for request_id, tokens in zip(output.num_scheduled_tokens, sampled, strict=True):
            tokens *= 1 + sum(
                lot() < self._shape.draft_acceptance for _ in drafts.get(request_id, ())
            )

    def propose(self) -> None:
        """Under async scheduling vLLM schedules placeholders of its own instead."""
        if not self._scheduler.scheduler_config.async_scheduling:
            shape, names = self._shape, [r.request_id for r in self._scheduler.running]
            sizes = (
                shape.draft_tokens * (self._random.random() < shape.draft_share) for _ in names
            )
            drafts = DraftTokenIds(names, [[SAMPLED_TOKEN] * size for size in sizes])
            self._scheduler.update_draft_token_ids(drafts)
