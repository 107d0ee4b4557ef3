"""A server and a log for the smoke script to check."""

import json

from tests.launch.helpers import planned
from tests.launch.servers import serving

LAUNCH = f"vllm-1 | vllm-prefill serve: vllm serve {planned('m', PROFILE='trace-round1')}\n"
REPORT = (
    "vllm-1 | INFO vllm-prefill: policy=slots max_num_batched_tokens=4096 max_num_seqs=48 "
    "max_num_partial_prefills=2 max_long_partial_prefills=2 long_prefill_token_threshold=24576\n"
)
GOOD_LOG = LAUNCH + REPORT


def openai_server(key=None, content="Hello", model_length=32768):
    def answer(request):
        if key and request.headers.get("Authorization") != f"Bearer {key}":
            return 401, "{}"
        if request.path == "/v1/models":
            return 200, json.dumps({"data": [{"id": "m", "max_model_len": model_length}]})
        if request.path == "/v1/chat/completions" and json.loads(request.body)["model"] == "m":
            return 200, json.dumps({"choices": [{"message": {"content": content}}]})
        return 404, "{}"

    return serving(answer)
