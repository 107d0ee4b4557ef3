import contextlib

import docker
import pytest

from .bases import Bases
from .project import Project


@pytest.fixture(scope="session")
def engine():
    try:
        client = docker.from_env(timeout=1800)
    except docker.errors.DockerException as error:
        pytest.exit(f"The container tests need a Docker engine: {error}", returncode=2)
    with contextlib.closing(client):
        yield client


@pytest.fixture(scope="session")
def bases(engine):
    return Bases(engine)


def _project(engine, tmp_path_factory):
    project = Project(engine, tmp_path_factory.mktemp("checkout"))
    yield project
    project.remove()


project = pytest.fixture(_project, name="project")
shared_project = pytest.fixture(_project, name="shared_project", scope="module")
