"""The tune and compare services, and what Compose makes of the files that `tune` writes."""

import pytest

from patcher.serve.knobs.saving import save_knobs
from patcher.serve.launch.deployment import Deployment
from patcher.serve.launch.plan import plan_launch
from tests.deploy.test_compose import CPU, GAUDI, ROUTER, container_environ, render, services

OLD = "MAX_LONG_PARTIAL_PREFILLS=1\nMAX_CUDAGRAPH_CAPTURE_SIZE=48\nPORT=9000\n"
TUNED = [
    {},
    {"max_num_batched_tokens": 1024, "long_prefill_token_threshold": 256},
    {"max_num_seqs": 96, "max_num_partial_prefills": 3, "max_long_partial_prefills": 3},
    {"max_num_seqs": 8, "prefill_policy": "adaptive", "target_itl_ms": 47.5},
    {"prefill_policy": "adaptive", "target_itl_ms": 50, "target_ttft_ms": 900, "shed_late": 1},
    {"prefill_policy": "adaptive"},
    {"prefill_policy": "adaptive", "tenant_header": "x-team", "tenant_weights": "a b=3,c=0.5"},
    {"kv_offload_gib": 1.5},
]


def volume_at(target, service):
    [mount] = [each for each in service["volumes"] if each["target"] == target]
    return {key: mount.get(key) for key in ("source", "read_only")}


def served_knobs(project):
    environ = container_environ(render(project))
    for name in environ.keys() & {"PROFILE", "LIVE_PROFILE"}:
        environ[name] = environ[name].replace("/configs", str(project / "configs"))
    values = plan_launch([], environ).settings.values()
    others = ("model", "port", "shutdown_timeout", "live_profile")
    return {k: v for k, v in values.items() if k not in others}


@pytest.mark.parametrize("files", [(), CPU])
def test_the_service_shares_the_image_but_no_gpu_and_up_leaves_it_out(project, files):
    assert list(services(project, *files)) == ["vllm"]
    both = services(project, *files, "--profile", "tune")
    tune, server = both["tune"], both["vllm"]
    assert (tune["image"], tune["build"]) == (server["image"], server["build"])
    assert not tune.keys() & {"deploy", "ports", "restart"}
    assert tune["entrypoint"] == ["vllm-prefill", "tune"]
    assert volume_at(tune["working_dir"], tune) == {"source": str(project), "read_only": None}
    assert volume_at("/traces", tune)["source"] == volume_at("/traces", server)["source"]


@pytest.mark.parametrize("files", [(), CPU, GAUDI, ROUTER])
def test_compare_reads_what_a_trial_records_by_itself(project, files):
    found = services(project, *files, "--profile", "compare", TRIAL_MINUTES="120")
    compare = found.pop("compare")
    assert compare["entrypoint"] == ["vllm-prefill", "compare"]
    assert (compare["image"], compare["build"]) == (found["vllm"]["image"], found["vllm"]["build"])
    assert not compare.keys() & {"deploy", "ports", "restart", "runtime"}
    assert "tune" not in found
    for server in (service for name, service in found.items() if name.startswith("vllm")):
        command = " ".join(plan_launch([], container_environ(server)).command)
        assert "--prefill-trial-minutes 120 --record-trace /traces" in command
        assert volume_at("/traces", server) == {"source": "traces", "read_only": None}
    assert volume_at("/traces", compare) == {"source": "traces", "read_only": True}


@pytest.mark.parametrize("knobs", TUNED)
def test_compose_serves_exactly_the_saved_setting(project, knobs):
    (project / ".env").write_text(OLD)
    save_knobs(project / ".env", knobs, overwrite=True)
    assert served_knobs(project) == knobs
    assert render(project)["ports"][0]["published"] == "9000"

    save_knobs(project / "configs/tuned.yaml", knobs, overwrite=False)
    (project / ".env").write_text("PROFILE=/configs/tuned.yaml\n")
    # A stock profile says so, as one that goes live must turn the server's policy off.
    stock = {} if "prefill_policy" in knobs else {"max_num_partial_prefills": 1}
    assert served_knobs(project) == stock | knobs


@pytest.mark.parametrize(
    "text",
    [
        "",
        OLD,
        "PROFILE=/configs/mixed.yaml\nMAX_NUM_SEQS: 2\n",
        "EXTRA_ARGS=--max-num-seqs 7\n",
        "LIVE_PROFILE=/configs/mixed.yaml\n",
    ],
)
def test_the_current_setting_is_what_compose_would_serve(project, text):
    (project / ".env").write_text(text)
    assert Deployment(project / ".env", {}).settings({}, None).values() == served_knobs(project)


def test_what_would_override_the_saved_setting_is_named(tmp_path):
    env_file = tmp_path / ".env"
    env_file.write_text("MAX_NUM_SEQS=4\nEXTRA_ARGS=--max_num_batched_tokens 99\n")
    deployment = Deployment(env_file, {"MAX_NUM_SEQS": "4", "TARGET_ITL_MS": "30"})

    def named(saved):
        return [line.split()[0] for line in deployment.obstacles(saved, {"max_num_seqs": 8})]

    assert named(env_file) == ["TARGET_ITL_MS", "EXTRA_ARGS"]
    assert named(tmp_path / "tuned.yaml") == ["MAX_NUM_SEQS", "TARGET_ITL_MS", "EXTRA_ARGS"]
