import os
import shutil
import socket
import ssl

import pytest

from patcher.serve.launch.process import find_server
from tests.launch.helpers import run, run_tool
from tests.launch.servers import healthy, idle_vllm, serving


@pytest.fixture
def health(tmp_path):
    def check(*arguments, **variables):
        with idle_vllm(tmp_path, *arguments) as pid:
            return run_tool("health", "--pid", str(pid), **variables)

    return check


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_follows_the_port_past_proxies(health, closed_port):
    proxy = f"http://127.0.0.1:{closed_port}"
    with serving(healthy) as port:
        result = health("--host", "0.0.0.0", f"--port={port}", http_proxy=proxy, no_proxy="")
    assert result.stdout == f"healthy: /health on 127.0.0.1 port {port} answered 200\n"
    assert result.returncode == 0


def test_follows_a_config_file_in_the_servers_directory(health, tmp_path):
    with serving(healthy) as port:
        (tmp_path / "vllm.yaml").write_text(f"port: {port}\n")
        assert health("--config", "vllm.yaml").returncode == 0


def test_ignores_the_config_file_that_vllm_ignores(health, tmp_path):
    (tmp_path / "vllm.yaml").write_text("uds: unused.sock\n")
    with serving(healthy) as port:
        assert health("--port", port, "--config=vllm.yaml").returncode == 0


def test_follows_a_unix_socket(health, tmp_path):
    with serving(healthy, uds=tmp_path / "s"):
        assert health("--uds", "s").returncode == 0


def test_follows_the_supervisors_port(health, closed_port):
    with serving(healthy) as port:
        result = health("--port", closed_port, "-dpm", "--data-parallel-supervisor-port", port)
    assert result.returncode == 0


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_follows_tls(health, tmp_path):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key -out cert"
    run(*make.split(), cwd=tmp_path).check_returncode()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with serving(healthy, tls=context) as port:
        assert health("--port", port, "--ssl-certfile", "cert").returncode == 0
        assert health("--port", port).returncode == 1


@pytest.mark.parametrize("mode", [["--grpc"], ["--ssl-cert-reqs", "2"]])
def test_only_connects_where_a_get_cannot_work(health, closed_port, mode):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert health("--port", listener.getsockname()[1], *mode).returncode == 0
    assert health("--port", closed_port, *mode).returncode == 1


def test_a_headless_node_only_has_to_run(health, closed_port):
    assert health("--headless", "--port", closed_port).returncode == 0


def test_failures_exit_1_with_the_reason(health, closed_port):
    with serving(lambda _: (503, "")) as port:
        results = {
            "answered 503": health("--port", port),
            "no answer": health("--port", closed_port),
            "cannot be read": health("--port", closed_port, "--config", "gone.yaml"),
            "no `vllm serve` is running": run_tool("health", "--pid", str(os.getpid())),
        }
    for reason, result in results.items():
        assert result.returncode == 1
        assert reason in result.stderr


def test_finds_the_server_among_other_processes(tmp_path):
    proc = tmp_path / "proc"
    (proc / "1").mkdir(parents=True)
    (proc / "1" / "cmdline").write_bytes(b"docker-init\0--\0vllm-prefill\0serve\0other\0")
    (proc / "2").mkdir()
    assert find_server(proc=proc) is None
    with idle_vllm(tmp_path, "--seed", 1) as pid:
        (proc / "7").symlink_to(f"/proc/{pid}")
        assert find_server(proc=proc).words == ["m", "--seed", "1"]
