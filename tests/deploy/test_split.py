"""The example that splits prefill from decode."""

import json

from vllm_router.launch_router import parse_router_args

from patcher.serve.launch.plan import plan_launch
from tests.deploy.test_compose import container_environ
from tests.deploy.test_tune import services

SPLIT = ("-f", "compose.yaml", "-f", "examples/split-prefill-decode.yaml")


def test_the_router_names_one_server_in_each_role(project):
    (project / ".env").write_text("PORT=9000\nEXTRA_ARGS=--seed 7\n")
    stack = services(project, *SPLIT)
    router = stack.pop("router")
    stack.pop("pid-namespace")
    asked = parse_router_args(router["command"])
    assert (asked.vllm_pd_disaggregation, asked.kv_connector) == (True, "nixl")
    assert [port["host_ip"] for port in router["ports"]] == ["127.0.0.1"]
    urls, gpus = {}, set()
    for name, server in stack.items():
        environ = container_environ(server)
        command = plan_launch([], environ).command
        transfer = json.loads(command[command.index("--kv-transfer-config") + 1])
        assert transfer["kv_connector"] == "NixlConnector"
        for words in ("--prefill-policy adaptive", "--seed 7", "--port 9000"):
            assert words in " ".join(command)
        assert environ["VLLM_NIXL_SIDE_CHANNEL_HOST"] == name
        assert "ports" not in server
        assert server["pid"] == "service:pid-namespace"
        urls[transfer["kv_role"]] = [f"http://{name}:9000"]
        gpus.add(environ["CUDA_VISIBLE_DEVICES"])
    prefill_urls = [url for url, _ in asked.prefill_urls]
    assert urls == {"kv_producer": prefill_urls, "kv_consumer": asked.decode_urls}
    assert gpus == {"0,1", "1,0"}
