"""The two kinds of server that a machine with no GPU and no registry can run, and their clients."""

import json
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.server.serving import CHAT_MODEL, CPU_ARGUMENTS, CPU_ENVIRONMENT
from patcher.lab.engine.shape import model_folder
from tests.server import official

NO_GPU = {"deploy": "!reset null"}
_MODEL_FILES = ["*.json", "*.txt", "*.safetensors"]


def with_real_weights(project, base):
    """The model goes into configs/, which Compose already mounts."""
    weights = snapshot_download(CHAT_MODEL, allow_patterns=_MODEL_FILES)
    shutil.copytree(weights, project.folder / "configs/model", copy_function=shutil.copyfile)
    project.use_base(base)
    project.set(
        COMPOSE_FILE="compose.yaml:compose/cpu.yaml",
        MODEL="/configs/model",
        MAX_MODEL_LEN="2K",
        EXTRA_ARGS=CPU_ARGUMENTS,
        **CPU_ENVIRONMENT,
    )


def with_no_model(project, base):
    """The official wheel, with an executor that only sleeps."""
    folder = project.folder / "configs/no-model"
    official.register_platform(folder)
    official.write_tokenizer(folder / "tokenizer")
    shutil.copytree(model_folder(), folder / "model")
    (folder / "model").chmod(0o755)
    shutil.copytree(Path(official.__file__).parent, folder / "tests/server")
    project.use_base(base)
    inside = "/configs/no-model"
    project.set(
        MODEL=f"{inside}/model",
        EXTRA_ARGS=" ".join([*official.ARGUMENTS.split(), "--tokenizer", f"{inside}/tokenizer"]),
        PYTHONPATH=f"{inside}:/opt/vllm-prefill/lib",
        STAND_IN_FOLDER="/tmp",
        VLLM_WORKER_MULTIPROC_METHOD="fork",
    )


def pieces(client, prompt, tokens):
    """A greedy answer, as it streams. Raises unless it is whole."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    reason = None
    with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                assert "choices" in event, event
                reason = event["choices"][0]["finish_reason"]
                yield event["choices"][0]["text"]
    assert reason == "length", f"the answer ended with {reason}"


def answer(client, prompt, tokens=8):
    return "".join(pieces(client, prompt, tokens))
