"""Finds code in vLLM that could assume stock's chunks, and says which was never reviewed."""

import ast

THRESHOLD = "long_prefill_token_threshold"
SCHEDULER_PACKAGE = "vllm.v1.core.sched"

# Under a policy every reader of the threshold sees 0. "Refused" ones are in policy/support.py.
REVIEWED = {
    "config/scheduler.py reads T in __post_init__": "safe: validation",
    "config/scheduler.py reads T in verify_max_model_len": "safe: validation",
    "config/vllm.py reads T in validate_block_size": "safe: 0 skips the hybrid assertion",
    "engine/arg_utils.py reads T in EngineArgs": "safe: the flag's default",
    "engine/arg_utils.py reads T in create_engine_config": "safe: passes it on",
    "v1/core/sched/scheduler.py reads T in schedule": "safe: 0 caps nothing",
    "v1/core/sched/scheduler.py reads T in _mamba_block_aligned_split": "safe: 0 means no cap",
    "v1/core/sched/scheduler.py reads T in _effective_long_prefill_threshold": "safe: 0 stays 0",
    "v1/core/sched/scheduler.py reads T in _validate_prefill_chunk_alignment": "safe: 0 passes",
    "models/deepseek_v41/nvidia/model_state.py reads T in _skip_tail_min_remaining": "refused",
    "v1/core/sched/async_scheduler.py subclasses as AsyncScheduler": "safe: tested",
    "v1/core/sched/diffusion_scheduler.py subclasses as DiffusionScheduler": "refused",
    "v1/core/sched/diffusion_scheduler.py subclasses as DiffusionAsyncScheduler": "refused",
    "v1/core/sched/prefix_lm_scheduler.py subclasses as PrefixLMScheduler": "safe: never chunks",
    "v1/core/sched/prefix_lm_scheduler.py subclasses as PrefixLMAsyncScheduler": "safe: as above",
}


def unreviewed(package):
    return sorted(set(findings(package)) - set(REVIEWED))


def findings(package):
    for path in package.rglob("*.py"):
        source = path.read_text(errors="replace")
        name = path.relative_to(package).as_posix()
        if THRESHOLD in source:
            yield from (f"{name} reads T in {scope}" for scope in _readers(ast.parse(source)))
        if SCHEDULER_PACKAGE in source or name.startswith("v1/core/"):
            yield from (f"{name} subclasses as {cls}" for cls in _subclasses(ast.parse(source)))


def _readers(node, scope="the module"):
    match node:
        case ast.FunctionDef() | ast.ClassDef():
            scope = node.name
        case ast.Attribute(attr=name, ctx=ast.Load()) if name == THRESHOLD:
            yield scope
        case ast.Call(func=ast.Name("getattr"), args=[_, ast.Constant(name), *_]) if (
            name == THRESHOLD
        ):
            yield scope
    for child in ast.iter_child_nodes(node):
        yield from _readers(child, scope)


def _subclasses(module):
    schedulers = {"Scheduler", "AsyncScheduler"}
    for node in ast.walk(module):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(SCHEDULER_PACKAGE):
            schedulers |= {a.asname or a.name for a in node.names if a.name.endswith("Scheduler")}
    for node in ast.walk(module):
        if isinstance(node, ast.ClassDef):
            bases = {ast.unparse(base).rpartition(".")[2] for base in node.bases}
            if bases & schedulers:
                schedulers.add(node.name)
                yield node.name
