"""What needs no engine. tests/containers builds the image."""

from docker.utils.build import exclude_paths

from tests.deploy.tools import require
from tests.launch.helpers import run


def test_hadolint():
    result = run(require("hadolint"), "docker/Dockerfile", "docker/router.Dockerfile")
    assert result.returncode == 0, result.stdout


def test_the_context_holds_no_secrets_or_leftovers(project):
    strays = {".env", "configs/.env", "configs/key.pem", "patcher/cli/__pycache__/main.pyc"}
    for name in strays:
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).touch()
    lines = (project / ".dockerignore").read_text().splitlines()
    patterns = [line for line in lines if line and not line.startswith("#")]
    context = exclude_paths(str(project), patterns, "docker/Dockerfile")
    assert "patcher/cli/main.py" in context
    assert not context & strays
