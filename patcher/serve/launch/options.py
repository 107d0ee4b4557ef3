"""Server settings that have a variable but are not scheduling knobs."""

from patcher.policy.values import Value, count, positive_number
from patcher.serve.knobs.table import BY_NAME, TRIAL, Knob

_parse_length = count(1, "32768 or 32K, or to auto")


def _model_length(text: str) -> Value:
    return "auto" if text.lower() in ("auto", "-1") else _parse_length(text)


def _model(text: str) -> str:
    if not text or text.startswith("-"):
        raise ValueError("a Hugging Face model name or a folder")
    return text


MODEL = Knob("model", "Hugging Face model name, or a folder", _model)
MODEL_LENGTH = Knob("max_model_len", "Longest prompt plus answer, in tokens", _model_length)
MEMORY_SHARE = Knob(
    "gpu_memory_utilization",
    "Share of the device's memory that vLLM takes",
    positive_number("0.9", maximum=1),
)
PORT = Knob("port", "Port that the server listens on", count(1, "8000", maximum=65535))
TENSOR_PARALLEL = Knob("tensor_parallel_size", "Devices that share one model", count(1, "2"))
DATA_PARALLEL = Knob("data_parallel_size", "Copies of the model", count(1, "2"))
SHUTDOWN_TIMEOUT = Knob(
    "shutdown_timeout",
    "Seconds that requests in flight get to finish on stop; 0 aborts them",
    count(0, "60"),
)
RECORD_TRACE = BY_NAME["record_trace"]
LIVE_PROFILE = BY_NAME["live_profile"]

OPTIONS = (
    MODEL,
    MODEL_LENGTH,
    MEMORY_SHARE,
    PORT,
    TENSOR_PARALLEL,
    DATA_PARALLEL,
    SHUTDOWN_TIMEOUT,
    TRIAL,
    RECORD_TRACE,
    LIVE_PROFILE,
)
EXTRA_ARGS = "EXTRA_ARGS"
