"""A checkout on which a test types what an operator would, and the containers that it starts."""

import contextlib
import json
import os
import re
import secrets
import socket
import subprocess
import time

import docker.errors
import httpx

from tests.deploy.tools import copy_checkout
from tests.launch.helpers import ROOT, clean_environ

OWNER = 4321  # Of the checkout: neither root nor a user that any image knows.
SETTINGS = re.findall(r"(?m)^#(\w+)=", (ROOT / ".env.example").read_text())
_OF_THE_CALLER = ("COMPOSE_FILE", "CPU", "ROUTER", "MAKEFLAGS", "MAKELEVEL", *SETTINGS)
_LONGEST_COMMAND_S = 1200


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited for {seconds} s"
        time.sleep(0.2)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Project:
    """Everything that it makes carries its random name, and `remove` removes only that."""

    def __init__(self, engine, folder):
        self.engine = engine
        self.name = f"vllm-prefill-test-{secrets.token_hex(4)}"
        self.folder = copy_checkout(folder)
        if os.geteuid() == 0:
            for path in (folder, *folder.rglob("*")):
                os.chown(path, OWNER, OWNER)
        self.port = free_port()
        self.client = httpx.Client(
            base_url=f"http://127.0.0.1:{self.port}", timeout=120, trust_env=False
        )
        self.set(COMPOSE_PROJECT_NAME=self.name, PORT=self.port, VLLM_NO_USAGE_STATS=1)

    def set(self, **variables):
        """Edits `.env`. None removes a variable."""
        path = self.folder / ".env"
        lines = path.read_text().splitlines() if path.exists() else []
        lines = [line for line in lines if line.partition("=")[0] not in variables]
        lines += [f"{name}={value}" for name, value in variables.items() if value is not None]
        path.write_text("".join(f"{line}\n" for line in lines))
        path.chmod(0o600)
        if os.geteuid() == 0:
            os.chown(path, OWNER, OWNER)

    def use_base(self, image):
        """Under a name of this project's, which the built image's name then holds too."""
        tag = secrets.token_hex(4)
        try:
            base = self.engine.images.get(image)
        except docker.errors.ImageNotFound:
            base = self.engine.images.pull(image)
        base.tag(self.name, tag)
        self.set(BASE_IMAGE=f"{self.name}:{tag}")

    def override(self, **services):
        text = json.dumps({"services": services}, indent=2).replace('"!reset null"', "!reset null")
        (self.folder / "compose.override.yaml").write_text(text)

    def start(self, command, **options):
        environ = {k: v for k, v in clean_environ().items() if k not in _OF_THE_CALLER}
        return subprocess.Popen(
            ["bash", "-c", command],
            cwd=self.folder,
            env=environ,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def attempt(self, command):
        """Its exit code, and all that it printed."""
        with self.start(f"timeout {_LONGEST_COMMAND_S} env {command}", stdout=subprocess.PIPE) as p:
            output = p.communicate()[0]
        print(f"$ {command}\n{output}")
        return p.returncode, output

    def type(self, command):
        code, output = self.attempt(command)
        assert code == 0, f"`{command}` exited {code}"
        return output

    def build(self, command="make image"):
        """The name of the image."""
        return re.search(r"(?m)^Built (\S+)$", self.type(command))[1]

    def containers(self, service=None):
        labels = [f"com.docker.compose.project={self.name}"]
        labels += [f"com.docker.compose.service={service}"] if service else []
        return self.engine.containers.list(all=True, filters={"label": labels}, ignore_removed=True)

    def container(self, service="vllm"):
        [found] = self.containers(service)
        return found

    def log(self, service="vllm"):
        return self.container(service).logs().decode()

    def health(self, service="vllm"):
        return self.container(service).attrs["State"]["Health"]["Status"]

    def answers(self):
        with contextlib.suppress(httpx.TransportError):
            return self.client.get("/health").is_success

    def metric(self, name, service="vllm"):
        """Asked from inside, as replicas publish no port."""
        url = f"http://127.0.0.1:{self.port}/metrics"
        fetch = f"import urllib.request as r; print(r.urlopen('{url}').read().decode())"
        code, text = self.container(service).exec_run(["python3", "-c", fetch])
        assert code == 0, text
        lines = text.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def remove(self):
        self.client.close()
        ours = {"label": f"com.docker.compose.project={self.name}"}
        for container in self.containers():
            print(f"{container.name} logged:\n{container.logs(tail=60).decode()}")
            container.remove(force=True, v=True)
        for each in self.engine.networks.list(filters=ours) + self.engine.volumes.list(
            filters=ours
        ):
            each.remove()
        for image in self.engine.images.list():
            for tag in (tag for tag in image.tags if self.name in tag):
                self.engine.images.remove(tag)
        for replaced in self.engine.images.list(filters=ours | {"dangling": True}):
            # Identical builds share an id, so another project may still use it.
            with contextlib.suppress(docker.errors.APIError):
                self.engine.images.remove(replaced.id)
