import re

from patcher import __version__
from patcher.serve.gaudi.variables import BUCKET_FILE, MEANINGS
from patcher.serve.launch.plan import plan_launch
from tests.deploy.test_compose import GAUDI, container_environ, render
from tests.launch.helpers import VARIABLES


def test_the_override_asks_for_gaudi_and_no_gpu(project):
    service = render(project, *GAUDI)
    assert (service["runtime"], service["ipc"]) == ("habana", "host")
    assert not service.keys() & {"deploy", "shm_size"}
    base = service["build"]["args"]["BASE_IMAGE"]
    assert "gaudi" in base
    assert service["image"] == f"vllm-prefill/{__version__}/{base}"
    assert plan_launch([], container_environ(service)).buckets == []


def test_every_variable_reaches_the_container(project):
    names = sorted({*VARIABLES, *MEANINGS, BUCKET_FILE})
    values = {name: str(2000 + number) for number, name in enumerate(names)}
    assert container_environ(render(project, *GAUDI, **values)).items() >= values.items()


def test_three_lengths_are_enough(project):
    (project / ".env").write_text(
        "VLLM_DECODE_SEQ_MIN=512\nVLLM_DECODE_SEQ_MAX=1536\nVLLM_DECODE_SEQ_STEP=128\n"
    )
    launch = plan_launch([], container_environ(render(project, *GAUDI)))
    assert "(256, 1, range(1024, 3073, 256))" in launch.buckets
    assert "--max-num-batched-tokens 8192 --max-num-seqs 256" in " ".join(launch.command)
    assert not launch.environ.keys() & MEANINGS.keys()


def test_the_examples_values_are_valid(project):
    example = (project / ".env.example").read_text()
    others = "PREFILL_POL|.*TARGET_|MAX_COLD|SHED|TENANT|LIVE_|VLLM_BUCKETING"
    (project / ".env").write_text(re.sub(rf"(?m)^#(?!{others})(?=\w+=)", "", example))
    assert plan_launch([], container_environ(render(project, *GAUDI))).buckets
