"""Stand-ins for vLLM's official images, for an engine that cannot reach a registry.

They are laid out as the official CPU image is: Debian, root, and a venv on the PATH. They hold
the tool's wheels too, so that no build step needs a network. Each is named by a hash of its
inputs, and so is built once.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import docker
import docker.errors
import pytest

from benchmarks.server.serving import cpu_tree
from patcher.lab.engine.interpreter import REQUIREMENTS
from patcher.lab.engine.wheels import copy_tree, stock_tree
from patcher.rewrite.record import digest
from tests.launch.helpers import ROOT

REPOSITORY = "vllm-prefill-stand-in"
SUITE, PYTHON = "bookworm", "3.11"
SYSTEM_PACKAGES = "python3,python3-venv,ca-certificates,libnuma1,libgomp1"
SITE = f"/opt/venv/lib/python{PYTHON}/site-packages"
WHEELS = "/opt/wheels"
SETTINGS = (
    "ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    f"ENV PIP_NO_INDEX=1 PIP_FIND_LINKS={WHEELS}",
    "WORKDIR /workspace",
)
LAUNCHER = """\
#!/opt/venv/bin/python3
from vllm.entrypoints.cli.main import main

if __name__ == "__main__":
    main()
"""
WITH_VLLM = f"""\
FROM {{parent}}
COPY site {SITE}
COPY vllm /opt/venv/bin/vllm
RUN chmod 755 /opt/venv/bin/vllm && python3 -m compileall -q -j 0 {SITE}/vllm
ENTRYPOINT ["vllm", "serve"]
"""


class Bases:
    def __init__(self, engine):
        self._engine = engine

    def python(self):
        """Python and pip alone, as in the router's base."""
        return self._imported("python", None)

    def cpu(self):
        """A vLLM that runs real weights."""
        return os.environ.get("BASE_IMAGE") or self._with_vllm(cpu_tree(), self._dependencies())

    def official(self, version):
        """The official wheel without its GPU binaries. It serves, but runs no model."""
        return self._with_vllm(stock_tree(version), self._dependencies())

    def bare(self, tree):
        """Enough to patch, and quick to build on: vLLM without its dependencies."""
        return self._with_vllm(tree, self.python())

    def _dependencies(self):
        return self._imported("dependencies", REQUIREMENTS)

    def _imported(self, kind, requirements):
        inputs = SUITE, SYSTEM_PACKAGES, SETTINGS, _wheel_requirements()
        name = _name(kind, inputs, requirements and requirements.read_text())
        if not self._exists(name):
            with tempfile.TemporaryDirectory() as scratch:
                root = Path(scratch, "root")
                self._lay_out_python(root, reuse=bool(requirements))
                if requirements:
                    _install(requirements, root)
                _import(root, name)
        return name

    def _lay_out_python(self, root, reuse):
        if not reuse:
            _bootstrap(root)
            return
        root.mkdir()
        container = self._engine.containers.create(self.python(), "true")
        try:
            with subprocess.Popen(["tar", "-xC", root], stdin=subprocess.PIPE) as tar:
                tar.stdin.writelines(container.export())
            assert tar.returncode == 0
        finally:
            container.remove()

    def _with_vllm(self, tree, parent):
        dockerfile = WITH_VLLM.format(parent=parent)
        name = _name(tree.name, dockerfile, LAUNCHER)
        if not self._exists(name):
            with tempfile.TemporaryDirectory() as context:
                copy_tree(tree, Path(context, "site"))
                for bytecode in list(Path(context).rglob("__pycache__")):
                    shutil.rmtree(bytecode)  # It is for this machine's Python.
                Path(context, "vllm").write_text(LAUNCHER)
                Path(context, "Dockerfile").write_text(dockerfile)
                self._engine.images.build(path=context, tag=name, forcerm=True, network_mode="none")
        return name

    def _exists(self, name):
        try:
            return self._engine.images.get(name)
        except docker.errors.ImageNotFound:
            return None


def _name(kind, *inputs):
    return f"{REPOSITORY}/{kind}:{digest(repr(inputs).encode())[:12]}"


def _wheel_requirements():
    """What the two Dockerfiles install."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, extras = settings["project"], settings["project"]["optional-dependencies"]
    router = [each for each in extras["dev"] if each.startswith("vllm-router")]
    tool = [*settings["build-system"]["requires"], *project["dependencies"], *extras["analysis"]]
    return tool + router


def _run(*command):
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def _bootstrap(root):
    if os.geteuid() or not shutil.which("debootstrap"):
        pytest.fail(
            "A stand-in base is made by root, with debootstrap. Run `sudo make test-containers` "
            "once; later runs reuse the images.",
            pytrace=False,
        )
    _run("debootstrap", "--variant=minbase", f"--include={SYSTEM_PACKAGES}", SUITE, root)
    shutil.rmtree(root / "var/cache/apt")
    _run("chroot", root, "/usr/bin/python3", "-m", "venv", "/opt/venv")
    platforms = [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in range(17, 37)]
    platforms.append("--platform=manylinux2014_x86_64")
    download = sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"
    options = f"--python-version={PYTHON}", *platforms, f"--dest={root}{WHEELS}"
    _run(*download, *options, *_wheel_requirements())


def _install(requirements, root):
    """With uv, as pip takes three minutes longer."""
    install = sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-cache", "--no-build"
    options = f"--python={sys.executable}", f"--python-version={PYTHON}", f"--target={root}{SITE}"
    _run(*install, *options, "-r", requirements)
    # Some packages ship templates that are not Python, so the exit code says nothing.
    compile_all = "/opt/venv/bin/python3", "-m", "compileall", "-qq", "-j", "0", SITE
    subprocess.run(["chroot", root, *compile_all], check=False)


def _import(root, name):
    changes = [f"--change={setting}" for setting in SETTINGS]
    with subprocess.Popen(["tar", "-cC", root, "."], stdout=subprocess.PIPE) as tar:
        subprocess.run(["docker", "import", *changes, "-", name], stdin=tar.stdout, check=True)
    assert tar.returncode == 0


if __name__ == "__main__":
    print(Bases(docker.from_env(timeout=1800)).cpu())
