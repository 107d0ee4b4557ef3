import json
import re
from statistics import fmean

import pytest

from patcher import __version__
from patcher.lab.sim.cost import REFERENCE
from patcher.lab.sim.job import job_for
from patcher.lab.sim.simulator import Simulator
from patcher.lab.workload import load_trace
from patcher.serve.knobs.table import KNOBS, POLICY, SEQUENCES
from patcher.serve.launch.plan import plan_launch
from tests.deploy.tools import compose_command
from tests.launch.helpers import VARIABLES, run

CPU = ("-f", "compose.yaml", "-f", "compose/cpu.yaml")
GAUDI = ("-f", "compose.yaml", "-f", "compose/gaudi.yaml")
ROUTER = ("-f", "compose.yaml", "-f", "compose/router.yaml")


def services(project, *files, **variables):
    result = run(*compose_command(), *files, "config", "--format", "json", cwd=project, **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def render(project, *files, **variables):
    return services(project, *files, **variables)["vllm"]


def container_environ(service):
    return {name: value for name, value in service["environment"].items() if value is not None}


def test_the_default_service(project):
    service = render(project)
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    [port] = service["ports"]
    assert (port["host_ip"], port["published"], port["target"]) == ("127.0.0.1", "8000", 8000)
    environ = container_environ(service)
    assert not environ.keys() & {knob.variable for knob in KNOBS}
    command = " ".join(plan_launch([], environ).command)
    assert command.startswith("vllm serve Qwen/Qwen2.5-1.5B-Instruct ")
    assert "--prefill-policy adaptive" in command
    assert "--shutdown-timeout 60" in command
    assert "--record-trace" not in command


@pytest.mark.parametrize("files", [(), CPU, GAUDI, ROUTER])
def test_the_default_is_adaptive_alone(project, files):
    settings = plan_launch([], container_environ(render(project, *files))).settings
    assert {k.name: settings.value(k) for k in KNOBS if settings.get(k)} == {
        "prefill_policy": "adaptive"
    }
    assert not settings.get(POLICY).explicit


@pytest.mark.parametrize("in_shell", [False, True])
@pytest.mark.parametrize(
    ("variables", "profile", "sequences"),
    [
        ({"PROFILE": "trace-round1"}, "trace-round1", 48),
        ({"MAX_LONG_PARTIAL_PREFILLS": "1"}, "trace-round1", 48),
        ({"EXTRA_ARGS": "--max-num-partial-prefills=3"}, "trace-round1", 48),
        ({"PROFILE": "adaptive", "MAX_NUM_PARTIAL_PREFILLS": "3"}, "adaptive", None),
    ],
)
def test_the_default_is_told_from_a_named_profile(project, in_shell, variables, profile, sequences):
    if not in_shell:
        (project / ".env").write_text("".join(f"{k}={v}\n" for k, v in variables.items()))
    service = render(project, **variables if in_shell else {})
    settings = plan_launch([], container_environ(service)).settings
    assert (settings.profile, settings.policy) == (profile, "slots")
    assert settings.value(SEQUENCES) == sequences


def test_the_default_does_not_make_plain_chat_queue_for_sequences(project):
    trace = load_trace("poisson:rate=20,prompt=200-1000,output=400,requests=150")

    def mean_ttft_ms(settings):
        run = simulator.submit(job_for(trace, REFERENCE, settings)).result()
        return fmean(result.ttft_ms for result in run.results)

    def served(**variables):
        return plan_launch([], container_environ(render(project, **variables))).settings

    with Simulator("0.24.0") as simulator:
        stock, default, limited = (
            mean_ttft_ms(served(PROFILE=name)) for name in ("stock", "", "trace-round1")
        )
    assert default < 2 * stock < limited / 5


def test_the_cpu_override(project):
    service = render(project, *CPU)
    assert "deploy" not in service
    assert service["build"]["args"]["BASE_IMAGE"].startswith("vllm/vllm-openai-cpu:")
    assert service["environment"]["MODEL"] == "Qwen/Qwen2.5-0.5B-Instruct"


@pytest.mark.parametrize("files", [(), CPU])
@pytest.mark.parametrize("base", ["", "vllm/vllm-openai-rocm:v0.32.0"])
def test_the_image_name_tells_what_is_built(project, files, base):
    service = render(project, *files, BASE_IMAGE=base)
    built_from = service["build"]["args"]["BASE_IMAGE"]
    assert base in built_from
    assert service["image"] == f"vllm-prefill/{__version__}/{built_from}"
    assert service["pull_policy"] == "never"
    assert service["build"]["context"] == str(project)


def test_compose_and_the_dockerfile_share_a_default_base(project):
    base = render(project)["build"]["args"]["BASE_IMAGE"]
    assert f"ARG BASE_IMAGE={base}\n" in (project / "docker/Dockerfile").read_text()


@pytest.mark.parametrize("files", [(), CPU])
def test_every_variable_reaches_the_container_from_a_root_env_file(project, files):
    values = {name: str(2000 + number) for number, name in enumerate(sorted(VARIABLES))}
    (project / ".env").write_text("".join(f"{name}={value}\n" for name, value in values.items()))
    assert container_environ(render(project, *files)).items() >= values.items()


def test_other_variables_reach_the_container_too(project):
    names = "HF_HUB_OFFLINE HF_ENDPOINT https_proxy NCCL_DEBUG CUDA_VISIBLE_DEVICES VLLM_PLUGINS"
    (project / ".env").write_text("".join(f"{name}=1\n" for name in [*names.split(), "HF_HOME"]))
    environ = plan_launch([], container_environ(render(project))).environ
    assert environ.items() >= dict.fromkeys(names.split(), "1").items()
    assert environ["HF_HOME"] == "/var/cache/vllm-prefill/huggingface"


def test_an_untidy_env_file_is_read_as_meant(project):
    (project / ".env").write_bytes(b'PORT=9000\r\nMAX_NUM_SEQS = "1K" \r\nPROFILE=\r\nMODEL=\r\n')
    service = render(project)
    assert (service["ports"][0]["published"], service["ports"][0]["target"]) == ("9000", 9000)
    settings = plan_launch([], container_environ(service)).settings
    assert (settings.profile, settings.value(SEQUENCES)) == ("adaptive", 1024)


@pytest.mark.parametrize(
    ("policy", "others"),
    [("slots", "PREFILL_POL|.*TARGET_|MAX_COLD|SHED|TENANT"), ("adaptive", ".*PARTIAL_|LONG_")],
)
def test_the_example_works_commented_and_its_values_are_valid(project, policy, others):
    example = (project / ".env.example").read_text()
    default = render(project)
    (project / ".env").write_text(example)
    assert render(project) == default
    example = example.replace("/configs/live.yaml", str(project / "configs/stock.yaml"))
    (project / ".env").write_text(
        re.sub(rf"(?m)^#(?!{others}|VLLM_BUCKETING)(?=\w+=)", "", example)
    )
    launch = plan_launch([], container_environ(render(project)))
    assert launch.settings.policy == policy
    assert launch.command[-2:] == ["--served-model-name", "chat"]


@pytest.mark.parametrize(("drain", "grace"), [("", "1m30s"), ("600", "10m30s")])
def test_docker_waits_longer_than_the_drain(project, drain, grace):
    assert render(project, SHUTDOWN_TIMEOUT=drain)["stop_grace_period"] == grace


def test_caches_are_volumes_and_profiles_are_mounted(project):
    service = render(project)
    mounts = {mount["target"]: mount for mount in service["volumes"]}
    for variable in ("HF_HOME", "VLLM_CACHE_ROOT"):
        assert mounts[service["environment"][variable]]["type"] == "volume"
    assert mounts["/configs"]["source"] == str(project / "configs")
    assert mounts["/configs"]["read_only"]


def test_secrets_travel_only_in_the_environment(project):
    service = render(project, VLLM_API_KEY="s3cret", HF_TOKEN="s3cret")
    assert service.pop("environment")["VLLM_API_KEY"] == "s3cret"
    assert "s3cret" not in json.dumps(service)
