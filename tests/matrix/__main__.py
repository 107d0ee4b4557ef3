"""Patches, checks, audits, tests and reverts each release. A full run rewrites the docs' table."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from patcher.lab.engine.wheels import copy_tree, stock_tree
from patcher.rewrite.releases import TESTED_RELEASES
from tests.conftest import ON_VLLM
from tests.matrix.audit import unreviewed
from tests.matrix.rules import objections

SUPPORT_PAGE = Path(__file__).parents[2] / "docs/support.md"
HEADER = "| vLLM | Behaviour tests |\n|---|---|\n"


class Failed(Exception):
    pass


def run(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Failed(done.stdout[-6000:] + done.stderr[-2000:])
    return done.stdout


def contents(tree):
    files = (path for path in tree.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(tree): path.read_bytes() for path in files}


def table_row(version):
    stock = stock_tree(version)
    if findings := unreviewed(stock / "vllm"):
        raise Failed(
            "review these, then list them in tests/matrix/audit.py:\n" + "\n".join(findings)
        )
    if findings := objections(version):
        raise Failed("\n".join(findings))
    with tempfile.TemporaryDirectory() as folder:
        tree = copy_tree(stock, Path(folder))
        patch = ["patcher", "patch", "--root", tree]
        run(*patch)
        report = json.loads(run(*patch, "--check", "--json"))
        if report["left_out"]:
            raise Failed("\n".join(report["left_out"].values()))
        tests = ["pytest", *ON_VLLM, "-q", "--show-capture=no", "-k", "not deliberate_break"]
        summary = run(*tests, f"--vllm={version}", f"--vllm-tree={tree}").splitlines()[-1]
        run(*patch, "--revert")
        if contents(tree) != contents(stock):
            raise Failed("the revert was not byte-exact")
    counts = ", ".join(re.findall(r"\d+ (?:passed|skipped)", summary))
    return f"| {version} | {counts} |\n"


def attempt(version):
    try:
        row = table_row(version)
    except Failed as failure:
        print(f"{version} FAILED: {failure}", flush=True)
        return None
    print(row, end="", flush=True)
    return row


def newest_release():
    return re.search(r"vllm \((.+?)\)", run("pip", "index", "versions", "vllm"))[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", help="versions, or `newest` (default: all tested)")
    chosen = parser.parse_args().releases
    releases = [newest_release() if name == "newest" else name for name in chosen]
    with ThreadPoolExecutor(2) as pool:
        rows = list(pool.map(attempt, releases or TESTED_RELEASES))
    if all(rows) and not chosen:
        table = re.compile(re.escape(HEADER) + r"(\|.*\n)*")
        SUPPORT_PAGE.write_text(table.sub(HEADER + "".join(rows), SUPPORT_PAGE.read_text()))
    return 0 if all(rows) else 1


sys.exit(main())
