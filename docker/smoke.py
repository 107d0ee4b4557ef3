"""Check a running server: the knobs in its log, /v1/models and /v1/chat/completions.

Standard library only, so that it runs on a host where nothing is installed.
"""

from __future__ import annotations

import argparse
import http.client
import json
import os
import re
import sys
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

LAUNCH_LINE = re.compile(r"vllm-prefill serve: vllm serve (.*)")
POLICY_LINE = re.compile(r"vllm-prefill: (policy=.*)")
FALLBACK_LINE = re.compile(r"vllm-prefill: (the profile's \w+ policy falls back to stock.*)")
TIMEOUT_SECONDS = 120


class Failure(Exception):
    pass


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="The key is VLLM_API_KEY.")
    parser.add_argument("--url", required=True, help="such as http://127.0.0.1:8000")
    parser.add_argument("--log", required=True, help="the server's log file, or - for stdin")
    args = parser.parse_args()
    try:
        log = sys.stdin.buffer.read() if args.log == "-" else Path(args.log).read_bytes()
        model = request(args.url, "/v1/models")["data"][0]
        print(f"ok /v1/models: {model['id']}")
        print(f"ok knobs: {check_knobs(log.decode(errors='replace'), model.get('max_model_len'))}")
        print(f"ok /v1/chat/completions: {chat(args.url, model['id'])!r}")
    except (Failure, OSError) as error:
        print(f"FAILED {error}", file=sys.stderr)
        return 1
    except (LookupError, TypeError) as error:
        print(f"FAILED the answer is not in the OpenAI format: {error!r}", file=sys.stderr)
        return 1
    return 0


def check_knobs(log: str, model_length: int | None) -> str:
    """Compare what `serve` last asked for with what the patched scheduler then logged."""
    launches = list(LAUNCH_LINE.finditer(log))
    reports: list[str] = POLICY_LINE.findall(log, launches[-1].end() if launches else 0)
    if not reports:
        raise Failure("knobs: the log has no `vllm-prefill: policy=` line; is this vLLM patched?")
    report = reports[-1].strip()
    if not launches:
        return f"{report} (the log has no `serve` command to compare with)"
    fallback = FALLBACK_LINE.search(log, launches[-1].end())
    if fallback and report.startswith("policy=stock"):
        return f"{report} ({fallback[1].strip()})"
    logged = dict(re.findall(r"(\w+)=([\w.]+)", report))
    asked = dict(re.findall(r"--(\w+) ([^-\s]\S*)", re.sub(r"(?<=\w)-", "_", launches[-1][1])))
    # A --config file may hold knobs that the command does not show.
    if policy := asked_policy(asked) or (None if "config" in asked else "stock"):
        asked["policy"] = policy
    for name, value in logged.items():
        if name in asked and value != asked[name] and not yielded(name, value, asked, model_length):
            raise Failure(f"knobs: asked for {name}={asked[name]}, but the log says {report}")
    return report


def asked_policy(asked: dict[str, str]) -> str | None:
    if asked.get("prefill_policy") == "adaptive":
        return "adaptive"
    return "slots" if asked.get("max_num_partial_prefills", "1") != "1" else None


def yielded(name: str, value: str, asked: dict[str, str], model_length: int | None) -> bool:
    """Whether vLLM may have changed this value to suit the model."""
    from_profile = name in asked.get("prefill_profile_knobs", "").split(",")
    if name == "long_prefill_token_threshold":
        clamped = from_profile and int(value) == model_length and int(value) < int(asked[name])
        return clamped or asked[name] == "0"
    return name == "max_num_batched_tokens" and from_profile and int(value) > int(asked[name])


def chat(url: str, model: str) -> str:
    messages = [{"role": "user", "content": "Say hello."}]
    body = {"model": model, "messages": messages, "max_tokens": 16, "temperature": 0}
    message = request(url, "/v1/chat/completions", body)["choices"][0]["message"]
    # A reasoning model may spend all 16 tokens before its answer starts.
    for field in ("content", "reasoning", "reasoning_content"):
        if message.get(field):
            return str(message[field])
    raise Failure("/v1/chat/completions: the answer is empty")


def request(url: str, route: str, body: object = None) -> Any:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("VLLM_API_KEY", "").strip():
        headers["Authorization"] = f"Bearer {key}"
    data = None if body is None else json.dumps(body).encode()
    without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        call = urllib.request.Request(url.rstrip("/") + route, data, headers)
        with without_proxies.open(call, timeout=TIMEOUT_SECONDS) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        detail = error.read(300).decode(errors="replace")
        hint = "; set VLLM_API_KEY to the server's key" if error.code == 401 else ""
        raise Failure(f"{route}: HTTP {error.code} {detail}{hint}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Failure(f"{route} at {url}: {error}") from None


if __name__ == "__main__":
    sys.exit(main())
