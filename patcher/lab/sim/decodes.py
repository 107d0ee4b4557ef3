"""The jobs that count a trace's decode batches, for choosing Gaudi buckets."""

from dataclasses import replace

from patcher.lab.sim.cost import Machine
from patcher.lab.sim.job import Job, job_for
from patcher.lab.workload.trace import Trace
from patcher.serve.gaudi.shapes import Limits
from patcher.serve.knobs.settings import Settings


def fit_machine(machine: Machine, limits: Limits) -> Machine:
    """The machine with the server's model length, and with its KV cache where that is known."""
    shape = replace(
        machine.shape,
        max_model_len=limits.model_length,
        kv_tokens=limits.kv_tokens or max(machine.shape.kv_tokens, limits.model_length),
        # A hybrid model's cache blocks are larger than those that its attention counts.
        block_size=machine.shape.block_size if machine.shape.hybrid else limits.block_size,
    )
    return replace(machine, shape=shape)


def decode_jobs(
    trace: Trace,
    hold_out: float,
    machine: Machine,
    settings: Settings,
    limits: Limits,
    **arguments: object,
) -> list[Job]:
    """One for the start of the trace, and one for the held-out end if that has a request."""
    kept = max(1, len(trace.requests) - int(hold_out * len(trace.requests)))
    parts = [trace.select(limit=kept)]
    if kept < len(trace.requests):
        parts.append(trace.select(skip=kept))
    machine = fit_machine(machine, limits)
    arguments["max_num_seqs"] = limits.sequences
    return [
        replace(job_for(part, machine, settings, **arguments), decode_block_size=limits.block_size)
        for part in parts
    ]
