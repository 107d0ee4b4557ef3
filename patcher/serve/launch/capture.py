"""Keep the CUDA graph capture size large enough for a full batch of decodes."""

from patcher.errors import UserError
from patcher.policy.vllm_view.graphs import USUAL_LARGEST_GRAPH
from patcher.serve.knobs.settings import Setting, Settings
from patcher.serve.knobs.table import BUDGET, CAPTURE_SIZE, SEQUENCES
from patcher.serve.launch.arguments import Arguments

_USUAL_SEQUENCES = 256  # vLLM's least default for a server on a GPU.


def fit_capture_size(settings: Settings, arguments: Arguments) -> None:
    capture = settings.get(CAPTURE_SIZE)
    if not capture:
        return
    if rival := rival_setting(arguments):
        if capture.explicit:
            raise UserError(f"{capture} conflicts with {rival}; remove one of them")
        settings.drop(capture, rival)
        return
    budget = settings.value(BUDGET)
    # vLLM captures the budget itself, on the grid or not, and no batch is larger.
    if arguments.uses("--enforce-eager") or (budget and int(budget) <= int(capture.value)):
        return
    if (captured := round_down(int(capture.value))) != capture.value:
        settings.notes.append(f"vLLM rounds {capture} down to {captured}")
    tokens_each = 1 + _speculative_tokens(arguments)
    if sequences := settings.get(SEQUENCES):
        _cover(settings, capture, sequences, tokens_each)
    elif (covered := captured // tokens_each) < _USUAL_SEQUENCES:
        settings.warnings.append(
            f"{capture} covers {covered} sequences, and vLLM's default is {_USUAL_SEQUENCES} or "
            f"more, so larger batches run without a CUDA graph; set {SEQUENCES.variable}, "
            f"or unset {CAPTURE_SIZE.variable}"
        )


def largest_graph(sequences: int, budget: int) -> int:
    """What vLLM captures where the capture size is unset, and nothing is drafted."""
    size = min(2 * sequences, USUAL_LARGEST_GRAPH)
    return budget if budget <= size else round_down(size)


def round_down(size: int) -> int:
    """The largest size that vLLM captures: 1, 2, 4, multiples of 8, and of 16 from 256."""
    if size < 8:
        return 1 << (size.bit_length() - 1)
    return size - size % (8 if size < 256 else 16)


def round_up(size: int) -> int:
    while round_down(size) != size:
        size += 1
    return size


def _cover(settings: Settings, capture: Setting, sequences: Setting, tokens_each: int) -> None:
    covered = round_down(int(capture.value)) // tokens_each
    if covered >= int(sequences.value):
        return
    needed = round_up(int(sequences.value) * tokens_each)
    demand = f"{sequences} at {tokens_each} tokens each" if tokens_each > 1 else sequences
    if not capture.explicit:
        settings.adjust(capture, needed, demand)
    elif covered and not sequences.explicit:
        settings.adjust(sequences, covered, capture)
    elif int(capture.value) < USUAL_LARGEST_GRAPH:  # vLLM's own choice would cover no more.
        raise UserError(
            f"{capture} does not cover {demand}, so full batches would run without a CUDA graph; "
            f"set {CAPTURE_SIZE.variable} to {needed} or more, or unset it"
        )


def rival_setting(arguments: Arguments) -> str | None:
    if arguments.uses("--cudagraph-capture-sizes"):
        return "--cudagraph-capture-sizes"
    for key in arguments.json_object("--compilation-config"):
        if key.removesuffix("+") in (CAPTURE_SIZE.name, "cudagraph_capture_sizes"):
            return f"{key} in --compilation-config"
    return None


def _speculative_tokens(arguments: Arguments) -> int:
    config = arguments.json_object("--speculative-config")
    tokens = str(arguments.value("--spec-tokens") or config.get("num_speculative_tokens"))
    return int(tokens) if tokens.isdecimal() else 0
