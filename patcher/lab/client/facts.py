"""What a vLLM server says about itself."""

import json
from contextlib import suppress
from dataclasses import dataclass, field

from patcher.errors import UserError
from patcher.extras import needs_analysis_extra
from patcher.lab.client.server import Server

with needs_analysis_extra("reading a server's metrics"):
    from prometheus_client.parser import text_string_to_metric_families

_LOAD_GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting")


@dataclass
class ServerFacts:
    model: str
    # Any of max_model_len, kv_tokens, block_size and hybrid.
    shape: dict[str, int] = field(default_factory=dict)
    requests_in_flight: float = 0
    metrics_problem: str | None = None


async def read_facts(server: Server, model: str | None) -> ServerFacts:
    facts = ServerFacts(model or await server.default_model())
    listing = await server.read("/v1/models", "list")
    with suppress(ValueError, LookupError, TypeError):  # A gateway may list less, or other names.
        [length] = [
            m["max_model_len"] for m in json.loads(listing)["data"] if m["id"] == facts.model
        ]
        if type(length) is int and length > 0:
            facts.shape["max_model_len"] = length
    try:
        _read_metrics(await server.read("/metrics"), facts)
    except UserError as error:
        facts.metrics_problem = str(error)
    except (ValueError, LookupError):
        facts.metrics_problem = f"{server.url}/metrics is not in Prometheus's format"
    return facts


def _read_metrics(text: str, facts: ServerFacts) -> None:
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if sample.name in _LOAD_GAUGES:
                facts.requests_in_flight += sample.value
            elif sample.name == "vllm:cache_config_info":
                facts.shape |= _cache_shape(sample.labels)


def _cache_shape(labels: dict[str, str]) -> dict[str, int]:
    numbers = {name: int(text) for name, text in labels.items() if text.isdecimal()}
    # Without prefix caching no state is saved at block ends, so a chunk may end anywhere.
    hybrid = "mamba_block_size" in numbers and labels.get("enable_prefix_caching") != "False"
    block_size = numbers.get("block_size", 0)
    # Blocks times their size overcounts where a request takes blocks in several cache groups.
    kv_tokens = numbers.get("kv_cache_size_tokens", numbers.get("num_gpu_blocks", 0) * block_size)
    sizes = {"block_size": block_size, "kv_tokens": kv_tokens}
    return {"hybrid": hybrid} | {name: size for name, size in sizes.items() if size}
