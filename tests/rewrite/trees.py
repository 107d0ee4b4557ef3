"""The files that the patcher reads, copied out of a real wheel."""

import contextlib
import io
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from patcher.cli.main import main
from patcher.lab.engine.trees import patched_tree
from patcher.lab.engine.wheels import stock_tree
from patcher.rewrite.edits import RETIRED_FILES, SCHEDULER
from patcher.rewrite.payload import POLICY_FOLDER
from patcher.rewrite.record import STATE_FOLDER
from patcher.rewrite.rules import RULES_BY_FILE

RELEASES = ("0.24.0", "0.32.0", "0.36.0")
# Only earlier versions of this tool patch these.
ONCE_PATCHED = [
    f"entrypoints/{folder}/api_router.py"
    for folder in ("generate", "openai/chat_completion", "openai/completion")
]


@dataclass
class Tree:
    root: Path

    @classmethod
    def stock(cls, version, root):
        return cls._copy(stock_tree(version), root)

    @classmethod
    def patched(cls, version, root):
        return cls._copy(patched_tree(stock_tree(version)), root)

    @classmethod
    def _copy(cls, source, root):
        for name in (*RULES_BY_FILE, *ONCE_PATCHED, "__init__.py", "_version.py"):
            if name in RETIRED_FILES and not (source / "vllm" / name).exists():
                (root / "vllm" / name).unlink(missing_ok=True)
                continue
            (root / "vllm" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / "vllm" / name, root / "vllm" / name)
        for name in (POLICY_FOLDER, STATE_FOLDER):
            if (source / "vllm" / name).is_dir():
                skip = shutil.ignore_patterns("__pycache__")
                shutil.copytree(source / "vllm" / name, root / "vllm" / name, ignore=skip)
        return cls(root)

    @property
    def package(self):
        return self.root / "vllm"

    @property
    def scheduler(self):
        return self.package / SCHEDULER

    def run(self, *arguments):
        """Runs `patch --json` and returns its report, after checking the exit code in it."""
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exit_code = main(["patch", "--root", str(self.root), "--json", *arguments])
        report = json.loads(output.getvalue())
        assert report["exit_code"] == exit_code
        return report

    def code(self, *arguments):
        return self.run(*arguments)["exit_code"]

    def snapshot(self):
        return {
            str(path.relative_to(self.root)): (
                path.stat().st_mode,
                path.is_dir() or path.read_bytes(),
            )
            for path in self.package.rglob("*")
        }

    def write(self, name, text):
        (self.package / name).unlink()  # it may be a link to the cached wheel's file
        (self.package / name).write_text(text)

    def call_it(self, version):
        self.write("_version.py", f"__version__ = {version!r}\n")
        return self

    def edit(self, path, old, new):
        text = path.read_text()
        assert old in text
        path.write_text(text.replace(old, new, 1))
