"""Turn the Gaudi variables into a bucket file for the server."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from patcher.errors import UserError
from patcher.policy.values import count
from patcher.serve.gaudi import variables
from patcher.serve.gaudi.bucket_file import file_lines, prompt_graphs, stated_limits
from patcher.serve.gaudi.grid import BATCH_SIZES, Grid, batch_sizes_for, grid_buckets
from patcher.serve.gaudi.shapes import DEFAULT_BLOCK_SIZE, Limits
from patcher.serve.gaudi.variables import BUCKET_FILE, CONTIGUOUS_PA, KV_TOKENS, LENGTH_VARIABLES
from patcher.serve.knobs import profiles
from patcher.serve.knobs.environ import read_variable
from patcher.serve.knobs.settings import Setting, Settings, Source
from patcher.serve.knobs.table import BUDGET, SEQUENCES, Knob
from patcher.serve.launch.arguments import Arguments
from patcher.serve.launch.options import MODEL_LENGTH

_ANY_MODEL_LENGTH = 2**24
_BUDGET, _SEQUENCES = 8192, 256  # What `buckets` assumes.
_KV_BLOCKS = Knob("num_gpu_blocks_override", "Blocks in the KV cache", count(1, "4096"))


def plan_buckets(settings: Settings, arguments: Arguments, environ: dict[str, str]) -> list[str]:
    """The lines of the file, if one is asked for. Takes the variables out of `environ`."""
    lines = []
    lengths, path = variables.read_lengths({}, environ), read_variable(environ, BUCKET_FILE)
    if lengths and path:
        raise UserError(
            f"{BUCKET_FILE} and {', '.join(LENGTH_VARIABLES)} both choose the buckets; "
            "unset the file or the lengths"
        )
    if lengths:
        _prepare_plugin(environ, settings.notes)
        sizes = variables.read_batch_sizes({}, environ)
        _fill_in_limits(settings, max(sizes) if sizes else _SEQUENCES, _BUDGET)
        limits = _limits(settings, arguments, environ)
        grid = Grid(lengths, batch_sizes_for(limits, sizes))
        buckets = grid_buckets(grid, limits)
        lines = file_lines(buckets, limits)
        settings.notes.append(
            f"Gaudi buckets: {len(buckets)} decode and {prompt_graphs(limits)} prompt graphs "
            f"from {grid}"
        )
    else:
        settings.notes += [
            f"{name} does nothing without {', '.join(LENGTH_VARIABLES)}"
            for name in (BATCH_SIZES, KV_TOKENS)
            if read_variable(environ, name)
        ]
    if path:
        environ[BUCKET_FILE] = path
        if stated := stated_limits(_first_lines(path)):
            _prepare_plugin(environ, settings.notes)
            _fill_in_limits(settings, stated.sequences, stated.budget)
            _check_file_limits(stated, settings, arguments)
    for name in variables.MEANINGS:
        environ.pop(name, None)  # vLLM warns about VLLM_ names that it does not know.
    return lines


def write_buckets(lines: list[str]) -> str:
    """The path of a new temporary file. It stays, since each worker reads it as it warms up."""
    try:
        with tempfile.NamedTemporaryFile(
            "w", prefix="vllm-prefill-buckets-", suffix=".txt", delete=False
        ) as file:
            file.writelines(f"{line}\n" for line in lines)
    except OSError as error:
        raise UserError(
            f"cannot write the Gaudi bucket file: {error.strerror}; "
            "set TMPDIR to a folder that can be written to"
        ) from None
    return file.name


def _first_lines(path: str) -> list[str]:
    try:
        with Path(path).open(encoding="utf-8", errors="replace") as file:
            return file.read(1000).splitlines()
    except OSError as error:
        raise UserError(f"{BUCKET_FILE}={path} cannot be read: {error.strerror}") from None


def _fill_in_limits(settings: Settings, sequences: int, budget: int) -> None:
    """Where a profile leaves them to vLLM, whose choice the buckets might not cover."""
    if settings.profile in (None, profiles.STOCK):
        return
    budget = int(settings.value(BUDGET) or budget)
    for knob, value in ((BUDGET, budget), (SEQUENCES, min(sequences, budget))):
        if not settings.get(knob):
            settings.by_knob[knob] = Setting(knob, value, Source.PROFILE)
            settings.notes.append(f"{knob.variable} is {value}, to match the Gaudi buckets")


def _check_file_limits(stated: Limits, settings: Settings, arguments: Arguments) -> None:
    remedy = "make the file again with `vllm-prefill buckets`, or change the setting"
    if (block_size := _block_size(arguments)) != stated.block_size:
        raise UserError(
            f"{BUCKET_FILE} was made for blocks of {stated.block_size} tokens, but the server's "
            f"--block-size is {block_size}; {remedy}"
        )
    made_for = (stated.model_length, stated.sequences, stated.budget)
    for knob, most in zip((MODEL_LENGTH, SEQUENCES, BUDGET), made_for, strict=True):
        value = settings.value(knob)
        problem = f"{BUCKET_FILE} was made for {knob.variable}={most}, but the server has "
        problem += str(settings.get(knob) or "vLLM's default")
        if isinstance(value, int) and value > most:
            raise UserError(f"{problem}, whose largest batches would have no bucket; {remedy}")
        if value != most:
            settings.notes.append(problem)


def _prepare_plugin(environ: dict[str, str], notes: list[str]) -> None:
    variables.refuse_contiguous_attention(environ)
    # Left unset, it follows another of the plugin's variables, VLLM_PREFIX_CACHING.
    environ[CONTIGUOUS_PA] = "false"
    if read_variable(environ, "VLLM_PROMPT_BS_BUCKET_MAX") not in (None, "1"):
        notes.append(
            "the bucket file warms up one prompt at a time, so the larger prompt batches that "
            "VLLM_PROMPT_BS_BUCKET_MAX allows will compile while serving"
        )


def _limits(settings: Settings, arguments: Arguments, environ: Mapping[str, str]) -> Limits:
    # vLLM would take these from the device, too late for the file.
    sequences, budget = settings.value(SEQUENCES), settings.value(BUDGET)
    if not (sequences and budget):
        unset = " and ".join(k.variable for k in (SEQUENCES, BUDGET) if not settings.get(k))
        raise UserError(f"the Gaudi buckets have to cover the largest batch; set {unset}")
    block_size = _block_size(arguments)
    kv_blocks = _flag_value(arguments, _KV_BLOCKS)
    kv_tokens = kv_blocks * block_size if kv_blocks else variables.read_kv_tokens({}, environ)
    length = settings.value(MODEL_LENGTH)
    if not isinstance(length, int):
        length = kv_tokens or _ANY_MODEL_LENGTH
        settings.notes.append(
            f"the Gaudi buckets reach {length} tokens, and the plugin will drop those beyond the "
            f"model's length, with warnings; set MAX_MODEL_LEN to a number for an exact fit"
        )
    return Limits(length, int(sequences), int(budget), block_size, kv_tokens)


def _block_size(arguments: Arguments) -> int:
    return _flag_value(arguments, variables.BLOCK_SIZE) or DEFAULT_BLOCK_SIZE


def _flag_value(arguments: Arguments, knob: Knob) -> int | None:
    text = arguments.value(knob.flag)
    return None if text is None else int(knob.parse(text, knob.flag))
