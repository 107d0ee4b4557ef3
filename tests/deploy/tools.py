"""Outside programs. Their tests skip without them, unless REQUIRE_TOOLS=1."""

import functools
import os
import re
import shutil

import pytest

from tests.launch.helpers import ROOT, run


def missing(tool):
    if os.environ.get("REQUIRE_TOOLS") == "1":
        pytest.fail(f"{tool} is not on PATH, and REQUIRE_TOOLS=1")
    pytest.skip(f"{tool} is not on PATH")


def require(tool):
    return shutil.which(tool) or missing(tool)


@functools.cache
def compose_command():
    for command in (("docker", "compose"), ("docker-compose",)):
        printed = run(*command, "version", "--short").stdout if shutil.which(command[0]) else ""
        if tuple(map(int, re.findall(r"\d+", printed))) >= (2, 24):
            return command
    return missing("Docker Compose 2.24 or later")


def copy_checkout(destination):
    """The working tree without what git ignores, such as the developer's own .env."""
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if listing.returncode:
        missing("git, with a checkout to list,")
    for name in listing.stdout.split("\0"):
        if (ROOT / name).is_file():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, destination / name)
    return destination
