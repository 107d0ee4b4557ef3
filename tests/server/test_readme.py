"""The README's one command that starts a server."""

import os
import signal
import socket
import subprocess

import pytest

from benchmarks.server.serving import CHAT_MODEL, Server
from tests.deploy.test_readme import READY_MADE, commands
from tests.deploy.tools import copy_checkout
from tests.launch.helpers import clean_environ

pytestmark = [pytest.mark.server, pytest.mark.slow]


def test_the_cpu_server_answers_under_adaptive(tmp_path):
    [command] = commands("serve-cpu")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (tmp_path / "server.log").open("w") as log:
        make = subprocess.Popen(
            ["bash", "-c", f"exec {command} {READY_MADE}"],
            cwd=copy_checkout(tmp_path / "project"),
            env=clean_environ(PORT=port, MAKEFLAGS=""),
            stdout=log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    server = Server(f"http://127.0.0.1:{port}", make.pid, tmp_path / "server.log")
    try:
        server.wait_until(lambda: make.poll() is not None or "startup complete" in server.log, 900)
        assert make.poll() is None, server.log
        body = {"model": CHAT_MODEL, "prompt": "One, two,", "max_tokens": 4}
        assert server.call("/v1/completions", body)["choices"][0]["text"]
        assert "vllm-prefill: policy=adaptive" in server.log
    finally:
        if make.poll() is None:
            os.killpg(make.pid, signal.SIGINT)  # As Ctrl-C does.
        make.wait(120)
