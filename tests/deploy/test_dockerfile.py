import filecmp
import json
import shutil
import stat
import sys

import pytest

from patcher import __version__
from patcher.engine.wheels import stock_tree
from tests.deploy.builder import Builder, BuildFailed, context_files
from tests.deploy.tools import copy_checkout, require
from tests.launch.helpers import RECORDER, ROOT, run, write_program
from tests.launch.servers import healthy, idle_vllm, serving

SITE = f"opt/venv/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A Python with pip, PyYAML and the official wheel, whose `vllm` command only reports."""
    base = tmp_path_factory.mktemp("base")
    run(sys.executable, "-m", "venv", base / "opt/venv").check_returncode()
    run(base / "opt/venv/bin/python3", "-m", "pip", "install", "pyyaml").check_returncode()
    shutil.copytree(stock_tree("0.36.0"), base / SITE, dirs_exist_ok=True)
    write_program(base / "opt/venv/bin/vllm", RECORDER, python="/usr/bin/env python3")
    (base / "usr/local/bin").mkdir(parents=True)
    return base


@pytest.fixture(scope="module")
def image(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    return Builder(copy_checkout(folder / "project"), base, folder / "root").build()


def files(root):
    found = (path for path in root.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(root)) for path in found}


def test_hadolint():
    result = run(require("hadolint"), "docker/Dockerfile", "docker/router.Dockerfile")
    assert result.returncode == 0, result.stdout


def test_the_context_holds_no_secrets_or_leftovers(project):
    strays = {".env", "configs/.env", "configs/key.pem", "patcher/cli/__pycache__/main.pyc"}
    for name in strays:
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).touch()
    context = context_files(project)
    assert "patcher/cli/main.py" in context
    assert not context & strays


def test_check_passes_in_the_image(image):
    result = image.run("vllm-prefill", "patch", "--check")
    assert result.returncode == 0
    assert str(image.root / SITE / "vllm") in result.stdout


def test_the_entrypoint_is_a_drop_in(image):
    arguments = ["m", "--max_num_seqs=8", "--api-key", "k"]
    ours = json.loads(image.run(*image.entrypoint, *arguments).stdout)
    theirs = json.loads(image.run("vllm", "serve", *arguments).stdout)
    assert ours["arguments"] == theirs["arguments"]
    assert set(ours["environ"].items()) ^ set(theirs["environ"].items()) == set()


def test_the_entrypoint_applies_a_shipped_profile(image):
    started = json.loads(image.run(*image.entrypoint, PROFILE="trace-round1", MODEL="m").stdout)
    assert "--max-num-partial-prefills 2" in " ".join(started["arguments"])
    assert "PYTHONPATH" not in started["environ"]


def test_the_healthcheck_runs(image, tmp_path):
    with serving(healthy) as port, idle_vllm(tmp_path, "--port", port) as pid:
        assert image.run(*image.healthcheck, "--pid", str(pid)).returncode == 0


def test_only_vllm_and_the_tools_own_files_differ_from_the_base(image, base):
    before, after = files(base), files(image.root)
    _, changed, removed = filecmp.cmpfiles(base, image.root, before, shallow=False)
    assert f"{SITE}/vllm/v1/core/sched/scheduler.py" in changed
    assert not removed
    allowed = (
        f"{SITE}/vllm/",
        f"{SITE}/vllm-0.36.0.dist-info/RECORD",
        "opt/vllm-prefill/",
        "usr/local/bin/vllm-prefill",
    )
    assert [name for name in [*changed, *after - before] if not name.startswith(allowed)] == []


def test_the_bases_packages_win(image):
    result = image.run("vllm-prefill", "serve", "--print", PROFILE="mixed", PYTHONVERBOSE=1)
    assert result.returncode == 0
    assert f"{image.root}/{SITE}/yaml/" in result.stderr
    assert "vllm-prefill/lib/yaml/" not in result.stderr


def test_another_user_can_read_everything_and_write_the_caches(image):
    for path in [
        *(image.root / "opt/vllm-prefill").rglob("*"),
        *image.root.glob(f"{SITE}/vllm/**/*"),
    ]:
        needed = stat.S_IROTH | (stat.S_IXOTH if path.is_dir() else 0)
        assert path.stat().st_mode & needed == needed, path
    assert (image.root / "usr/local/bin/vllm-prefill").stat().st_mode & stat.S_IXOTH
    compose = (ROOT / "compose/gpu.yaml").read_text()
    for name in ("huggingface", "vllm"):
        assert f"-cache:/var/cache/vllm-prefill/{name}\n" in compose
        assert (image.root / "var/cache/vllm-prefill" / name).stat().st_mode & stat.S_IWOTH
    assert (image.root / "traces").stat().st_mode & stat.S_IWOTH


def test_labels(image):
    assert image.labels["org.opencontainers.image.version"] == __version__
    assert image.labels["org.opencontainers.image.base.name"] == "base:1"


@pytest.mark.slow
def test_an_untested_release_fails_the_build_unless_allowed(base, project, tmp_path):
    newer = shutil.copytree(base, tmp_path / "newer", symlinks=True)
    info = (newer / SITE / "vllm-0.36.0.dist-info").rename(newer / SITE / "vllm-9.0.0.dist-info")
    for path in (info / "METADATA", newer / SITE / "vllm/_version.py"):
        path.write_text(path.read_text().replace("0.36.0", "9.0.0"))
    with pytest.raises(BuildFailed, match=r"(?s)exit 4: .*9\.0\.0"):
        Builder(project, newer, tmp_path / "refused/root").build()
    allowed = Builder(project, newer, tmp_path / "allowed/root", ALLOW_UNTESTED="1").build()
    assert allowed.run("vllm-prefill", "patch", "--check").returncode == 0
