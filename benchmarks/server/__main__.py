"""Serve stock vLLM and each profile in turn, replay the same traffic, and compare them."""

import argparse
import json
import platform
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from benchmarks.server.devices import DEVICES
from benchmarks.server.report import format_report
from benchmarks.server.serving import REPOSITORY, SERVE, serving
from patcher import __version__
from patcher.cli.numbers import positive_int
from patcher.errors import UserError
from patcher.lab.engine.trees import patched_tree
from patcher.rewrite.install import find_install
from patcher.serve.knobs import profiles

FORMAT = 1
COMMAND = [sys.executable, "-m", "patcher"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server", description=__doc__)
    parser.add_argument("device", choices=DEVICES, help="gpu uses a copy of the installed vLLM")
    parser.add_argument("--model", help="a Hugging Face name, or a folder")
    parser.add_argument(
        "--dummy-weights", action="store_true", help="needs only the model's config.json"
    )
    parser.add_argument(
        "--setting",
        action="append",
        metavar="'PROFILE [VARIABLE=VALUE ...]'",
        help="a server to measure; may be repeated. The profile stock runs unpatched",
    )
    parser.add_argument(
        "--traffic",
        action="append",
        metavar="'TRACE [OPTION ...]'",
        help="arguments for `vllm-prefill replay`; may be repeated",
    )
    parser.add_argument("--vllm-args", default="", help="for every server: --vllm-args='-tp 2'")
    parser.add_argument(
        "--runs", type=positive_int, default=3, help="every other one is in reverse (default: 3)"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=REPOSITORY / "build" / time.strftime("bench-%Y%m%d-%H%M%S"),
        help="a new folder for the results and the servers' logs (default: under build/)",
    )
    args = parser.parse_args()
    device = DEVICES[args.device]
    args.model = args.model or device.model
    args.setting = list(dict.fromkeys(args.setting or device.settings))
    args.traffic = args.traffic or [device.traffic]
    dummy = "--load-format dummy --skip-tokenizer-init" if args.dummy_weights else ""
    args.vllm_args = " ".join(filter(None, [device.vllm_args, dummy, args.vllm_args]))
    return args


def words_of(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UserError(f"cannot read {text!r}: {error}") from None


def variables_of(setting: str) -> dict[str, str]:
    words = words_of(setting)
    if not words or not all("=" in word for word in words[1:]):
        raise UserError(f"--setting {setting!r} must be a profile, then any VARIABLE=VALUE")
    profiles.load_profile(words[0])
    return {profiles.VARIABLE: words[0], **dict(word.split("=", 1) for word in words[1:])}


def replay(url: str, traffic: str, prompt_seed: int) -> dict:
    options = ["--url", url, "--json", "--prompt-seed", str(prompt_seed)]
    done = subprocess.run(
        [*COMMAND, "replay", *words_of(traffic), *options], stdout=subprocess.PIPE, check=False
    )
    if not done.stdout:
        raise UserError(f"could not replay {traffic!r}")
    return json.loads(done.stdout)


def measure(args: argparse.Namespace, stock: Path, settings: dict[str, dict]) -> Iterator[dict]:
    device = DEVICES[args.device]
    command = [*SERVE, args.model, "--enable-prompt-tokens-details", *words_of(args.vllm_args)]
    order = list(enumerate(settings.items(), 1))
    for run in range(1, args.runs + 1):
        for number, (setting, variables) in order:
            print(f"Run {run} of {args.runs}: {setting}", file=sys.stderr)
            tree = stock if variables[profiles.VARIABLE] == profiles.STOCK else patched_tree(stock)
            folder = args.out / f"run{run}-setting{number}"
            with serving(tree, command, folder, **device.environment | variables) as server:
                if replay(server.url, device.warm_up, prompt_seed=0)["failed"]:
                    raise server.failure("failed requests while it warmed up")
                # Each traffic has its own tokens, so that none finds another's in the cache.
                for prompt_seed, traffic in enumerate(args.traffic, 1):
                    summary = replay(server.url, traffic, prompt_seed)
                    yield {"run": run, "setting": setting, "traffic": traffic, "summary": summary}
                with server.open("/metrics") as metrics:
                    (folder / "metrics.txt").write_bytes(metrics.read())
        order.reverse()  # A machine that drifts then favours no setting.


def main() -> None:
    args = parse_arguments()
    settings = {setting: variables_of(setting) for setting in args.setting}
    if args.out.exists():
        raise UserError(f"{args.out} exists; give --out a new folder")
    hardware, stock = DEVICES[args.device].describe(), DEVICES[args.device].stock_tree()
    setup = {
        "Hardware": hardware,
        "Software": f"vLLM {find_install(stock).version}, PyTorch {version('torch')}, "
        f"Python {platform.python_version()}, vllm-prefill {__version__}",
        "Model": f"{args.model} {args.vllm_args}".strip(),
    }
    replays = []
    for each in measure(args, stock, settings):
        # Written after every replay, so that a benchmark cut short keeps what it measured.
        replays.append(each)
        results = {"format": FORMAT, "setup": setup, "replays": replays}
        (args.out / "results.json").write_text(json.dumps(results, indent=2))
        (args.out / "comparison.txt").write_text(format_report(setup, replays) + "\n")
    print(format_report(setup, replays), f"Saved in {args.out}", sep="\n\n")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (UserError, OSError) as error:
        print(f"benchmarks.server: {error}", file=sys.stderr)
        sys.exit(2)
