"""What the Dockerfile builds, and what it refuses to."""

import io
import json

import pytest

from patcher import __version__
from patcher.lab.engine.wheels import stock_tree

from .bases import SITE
from .servers import NO_GPU, answer, with_no_model

pytestmark = pytest.mark.containers

SCHEDULER = f"{SITE}/vllm/v1/core/sched/scheduler.py"
OLDEST, NEWEST = "0.24.0", "0.36.0"


def run_in(engine, image, *command, **options):
    container = engine.containers.create(image, command, network_mode="none", **options)
    try:
        container.start()
        return container.wait()["StatusCode"], container.logs().decode()
    finally:
        container.remove(force=True)


def changed_copy(project, image, command):
    """The image after a further build step."""
    name = f"{project.name}:changed"
    dockerfile = io.BytesIO(f"FROM {image}\nRUN {command}".encode())
    project.engine.images.build(fileobj=dockerfile, tag=name, forcerm=True, network_mode="none")
    return name


@pytest.fixture(scope="module")
def base(bases):
    return bases.bare(stock_tree(OLDEST))


@pytest.fixture(scope="module")
def image(shared_project, base):
    for stray in ("configs/.env", "configs/key.pem", "patcher/.env"):
        (shared_project.folder / stray).write_text("not for the image")
    shared_project.use_base(base)
    return shared_project.build("make image check")


def test_its_name_and_labels_tell_what_it_is(engine, image):
    labels = engine.images.get(image).labels
    assert labels["org.opencontainers.image.version"] == __version__
    assert image == f"vllm-prefill/{__version__}/{labels['org.opencontainers.image.base.name']}"


@pytest.mark.parametrize("user", ["0", "2000:0"])
def test_check_passes_in_a_read_only_container(engine, image, user):
    options = {"entrypoint": "vllm-prefill", "user": user, "read_only": True}
    code, output = run_in(engine, image, "patch", "--check", **options)
    assert code == 0, output


def test_the_entrypoint_is_a_drop_in(engine, image):
    code, output = run_in(engine, image, "--print", "m", "-tp", "2", user="2000:0")
    assert (code, output.splitlines()[0]) == (0, "vllm serve m -tp 2")


def test_the_entrypoint_applies_a_shipped_profile(engine, image):
    _, output = run_in(engine, image, "--print", environment={"PROFILE": "trace-round1"})
    assert "--max-num-partial-prefills 2" in output


def test_the_healthcheck_fails_without_a_server(engine, image):
    _, *command = engine.images.get(image).attrs["Config"]["Healthcheck"]["Test"]
    code, output = run_in(engine, image, entrypoint=command)
    assert code == 1
    assert "no `vllm serve` is running" in output


def test_only_vllm_and_the_tool_differ_from_the_base(engine, image, base):
    def files(name):
        listing = "find / -xdev ! -type d ! -name *.pyc -printf %p\\t%s\\t%Ts\\n"
        code, output = run_in(engine, name, *listing.split()[1:], entrypoint="find")
        assert code == 0, output
        return set(output.splitlines())

    differing = {line.partition("\t")[0] for line in files(image) ^ files(base)}
    allowed = (
        f"{SITE}/vllm/",
        f"{SITE}/vllm-{OLDEST}.dist-info/RECORD",
        "/opt/vllm-prefill/",
        "/usr/local/bin/vllm-prefill",
        # The engine writes these into each container.
        "/.dockerenv",
        "/etc/host",
        "/etc/mtab",
        "/etc/resolv.conf",
    )
    assert SCHEDULER in differing
    assert [name for name in differing if not name.startswith(allowed)] == []
    assert [name for name in differing if name.endswith((".env", "key.pem"))] == []


def test_check_fails_once_the_scheduler_is_changed(shared_project, image):
    changed = changed_copy(shared_project, image, f"echo '# changed' >> {SCHEDULER}")
    code, output = shared_project.attempt(f"IMAGE={changed} make check")
    assert code
    assert "scheduler.py" in output


@pytest.mark.slow
def test_the_build_fails_on_a_base_that_the_patch_does_not_fit(project, base):
    project.use_base(
        changed_copy(project, base, f"sed -i 's/def schedule(/def plan(/' {SCHEDULER}")
    )
    code, output = project.attempt("make image")
    assert code
    assert "Scheduler.schedule is defined 0 times" in output
    assert not project.engine.images.list(f"vllm-prefill/{__version__}/{project.name}")


@pytest.mark.slow
def test_an_untested_release_fails_the_build_unless_allowed(project, bases):
    info = f"{SITE}/vllm-9.0.0.dist-info"
    rename = f"mv {SITE}/vllm-{NEWEST}.dist-info {info}"
    renumber = f"sed -i s/{NEWEST}/9.0.0/ {info}/METADATA {SITE}/vllm/_version.py"
    newest = bases.bare(stock_tree(NEWEST))
    project.use_base(changed_copy(project, newest, f"{rename} && {renumber}"))
    code, output = project.attempt("make image")
    assert code
    assert "9.0.0" in output
    project.type("ALLOW_UNTESTED=1 make image check")


@pytest.mark.slow
def test_upgrade_and_rollback(project, bases):
    """From the oldest official wheel to the newest, by the steps of docs/deploy.md."""

    def serving():
        assert answer(project.client, "1 2 3")
        return project.client.get("/version").json()["version"]

    with_no_model(project, bases.official(OLDEST))
    project.override(vllm=NO_GPU)
    project.type("make image check up smoke")
    [noted] = json.loads(project.type("docker compose images --format json"))

    project.use_base(bases.official(NEWEST))
    project.type("make image check")
    assert serving() == OLDEST
    project.type("make up smoke")
    assert serving() == NEWEST

    project.set(IMAGE=f"{noted['Repository']}:{noted['Tag']}", PROFILE="stock")
    assert "policy=stock" in project.type("make up smoke")
    assert serving() == OLDEST
