"""Where the public data lies. docs/benchmarks.md names its sources."""

from pathlib import Path

TRACES = Path(__file__).parents[2] / "shared/data/traces"
MOONCAKE = "mooncake_conversation_trace.jsonl"
