"""The names that the make targets give an image. A recorder stands where an engine would."""

import json

import pytest

from patcher import __version__
from tests.deploy.tools import compose_command, require
from tests.launch.helpers import run, write_program

DIGEST = "sha256:" + "0123456789abcdef" * 4
DOCKER = """\
import json, os, sys
words = sys.argv[1:]
if words[0] == "compose" and {"config", "version"} & set(words):
    compose = os.environ["REAL_COMPOSE"].split()
    os.execvp(compose[0], compose + words[1:])
with open("calls", "a") as calls:
    print(json.dumps([os.environ.get("IMAGE"), *words]), file=calls)
"""


@pytest.fixture
def make(project, tmp_path):
    docker = write_program(tmp_path / "recorder", DOCKER)

    def call(
        *arguments,
    ):
        result = run(
            *(require("make"), "-f", "docker/targets.mk", f"DOCKER={docker}", *arguments),
            cwd=project,
            REAL_COMPOSE=" ".join(compose_command()),
        )
        return result, json.loads((project / "calls").read_text().splitlines()[-1])

    return call


@pytest.mark.parametrize(
    ("base", "name"),
    [
        ("vllm/vllm-openai:v0.36.0", "vllm/vllm-openai:v0.36.0"),
        ("registry:5000/vllm:v1", "registry-5000/vllm:v1"),
        (f"vllm/vllm-openai:v1@{DIGEST}", "vllm/vllm-openai:v1-0123456789ab"),
        (f"registry:5000/vllm@{DIGEST}", "registry-5000/vllm:0123456789ab"),
    ],
)
def test_any_base_gives_a_valid_name(make, base, name):
    _, call = make("image", f"BASE_IMAGE={base}")
    assert call == [f"vllm-prefill/{__version__}/{name}", "compose", "build"]


def test_a_chosen_name_is_kept(make, project):
    (project / ".env").write_text("IMAGE=registry:5000/mine:1\n")
    _, call = make("image")
    assert call == ["registry:5000/mine:1", "compose", "build"]


@pytest.mark.parametrize("version", ["1.29.2", "v2.9.0", ""])
def test_an_old_compose_is_named(project, tmp_path, version):
    old = write_program(tmp_path / "compose", f"print({version!r})")
    result = run(require("make"), "image", f"COMPOSE={old}", cwd=project)
    assert result.returncode
    assert f"Compose 2.24 or later, and found {version or 'none'}." in result.stderr


def test_the_routed_stack_builds_the_same_server_image(make):
    _, call = make("image", "ROUTER=1")
    assert call[0] == make("image")[1][0]
    assert "compose/router.yaml" in call


def test_one_command_changes_the_version_everywhere(project):
    def holders(version):
        found = run(
            "grep", "-rlwF", version, "compose", "docker", "patcher/__init__.py", cwd=project
        )
        return set(found.stdout.split())

    before = holders(__version__)
    result = run(require("make"), "-f", "docker/targets.mk", "version", "NEW=9.8.7", cwd=project)
    assert (result.stdout, holders(__version__), holders("9.8.7")) == ("9.8.7\n", set(), before)
