"""What `tune` is asked: from its flags and `.env`, or from a server's recording."""

import argparse
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from patcher.cli.draft_arguments import drafts_from_arguments
from patcher.cli.fleet_arguments import fleet_fields
from patcher.cli.machine_arguments import (
    engine_options,
    length_notes,
    machine_from_arguments,
    refuse_a_machine,
    shape_from_arguments,
)
from patcher.cli.target_arguments import targets_from_arguments
from patcher.cli.trace_arguments import names_a_recording, trace_from_arguments
from patcher.errors import UserError
from patcher.lab.results import Summary, Targets
from patcher.lab.results.recorded import recorded_run
from patcher.lab.sim.calibration.reach import extrapolation_notes
from patcher.lab.sim.calibration.recorded_server import RecordedServer
from patcher.lab.sim.cost import Machine
from patcher.lab.sim.job import Job
from patcher.lab.sim.machines import reshaped
from patcher.lab.sim.tuning.candidate import Candidate
from patcher.lab.sim.tuning.trials import Problem
from patcher.lab.workload import Trace
from patcher.lab.workload.recording import as_trace
from patcher.lab.workload.recording_files import load_recording
from patcher.serve.knobs.env_file import EnvFile
from patcher.serve.knobs.settings import Settings
from patcher.serve.knobs.table import KNOBS, KV_OFFLOAD
from patcher.serve.knobs.vllm_flags import VARIABLE, switches_in
from patcher.serve.launch.deployment import Deployment


@dataclass(frozen=True)
class Question:
    problem: Problem
    current: Candidate | None
    vllm_version: str | None
    notes: list[str] = field(default_factory=list)
    # What a recording measured, and the job that should give the same.
    check: tuple[Summary, Job] | None = None


def question_from_arguments(
    args: argparse.Namespace, env_file: Path, deployment: Deployment
) -> Question:
    targets = targets_from_arguments(args)
    if targets is None:
        raise UserError("there is nothing to tune for; give --ttft-ms, --tpot-ms or both")
    if not args.share:
        raise UserError("--share must be above 0")
    if names_a_recording(args.trace):
        return _from_recording(args, targets, deployment)
    settings = deployment.settings(vars(args), args.profile)
    flags = switches_in((EnvFile(env_file).variables() | os.environ).get(VARIABLE, ""))
    current = Candidate.of(settings or Settings(), flags) if settings or flags else None
    args.max_model_len = args.max_model_len or deployment.model_length()
    machine, trace = machine_from_arguments(args), trace_from_arguments(args)
    problem = _problem(args, trace, machine, targets, {})
    notes = [*extrapolation_notes(args.cost_model, trace), *length_notes(trace, machine)]
    return Question(problem, current, args.vllm, notes)


def _from_recording(args: argparse.Namespace, targets: Targets, deployment: Deployment) -> Question:
    recording = load_recording(Path(args.trace))
    as_sent = as_trace(recording).select(args.skip, args.limit)
    trace = as_sent.scale_time(args.time_scale)
    trace = trace.paced(args.concurrency, args.max_pause_s, args.time_limit_s)
    headers = [recording.requests[int(request.id)][0] for request in as_sent.requests]
    server = RecordedServer(recording, headers[-1])
    settings: Settings | None = server.settings
    if args.profile or any(getattr(args, knob.name) is not None for knob in KNOBS):
        settings = deployment.settings(vars(args), args.profile)
    current = Candidate.of(settings) if settings else None
    unmodelled = (each for each in server.header.unmodelled if each != "speculative decoding")
    notes = [
        f"The server used {each}, which is not modelled; confirm the result in a trial."
        for each in unmodelled
    ]
    args.replicas = args.replicas or server.replicas
    version = args.vllm or server.vllm_version
    if args.cost_model or args.model_config:
        problem = _problem(
            args, trace, machine_from_arguments(args), targets, server.engine_options
        )
        return Question(problem, current, version, extrapolation_notes(args.cost_model, trace))

    refuse_a_machine(args, "needs --model-config")
    has_tier = any(each and each.value(KV_OFFLOAD) for each in (server.settings, settings))
    if (has_tier or args.host_memory_gib) and not server.header.kv_bytes_per_token:
        raise UserError(
            f"{args.trace} does not know kv_bytes_per_token, which the host-memory tier needs; "
            "set it in a file from `calibrate --recorded`, and pass that as --cost-model"
        )
    fitted = server.cost_file()
    machine = reshaped(fitted.machine, **shape_from_arguments(args))
    problem = _problem(args, trace, machine, targets, server.engine_options)
    notes += extrapolation_notes(fitted, trace)
    if recording.blocks:
        notes.append(
            "The cost model was fitted to this recording, but could not be checked against it, "
            "as a trial switches policies. For that check, record with TRIAL_MINUTES unset."
        )
        return Question(problem, current, version, notes)
    pairs = zip(as_sent.requests, headers, strict=True)
    alike = [request for request, header in pairs if header.knobs == server.header.knobs]
    if len(alike) < len(headers):
        notes.append(
            "The settings changed during this recording. The cost model is checked only against "
            f"the {len(alike):,} requests that ran under the last ones."
        )
    as_recorded = replace(
        problem,
        trace=replace(as_sent, requests=alike).select(),
        machine=reshaped(fitted.machine, **drafts_from_arguments(args)),
        engine_options=server.engine_options,
        replicas=server.replicas,
    )
    # A request's time alone is not measured, so targets that need it cannot be checked.
    judged_by = None if targets.alone_multiple else targets
    measured = recorded_run(recording, as_recorded.trace, judged_by, args.short_tokens).summary
    job = as_recorded.job(Candidate.of(server.settings))
    return Question(problem, current, version, notes, (measured, job))


def _problem(
    args: argparse.Namespace,
    trace: Trace,
    machine: Machine,
    targets: Targets,
    recorded_options: dict[str, object],
) -> Problem:
    graded = targets.ttft_ideal_ms or targets.tpot_ideal_ms
    objective = args.objective or (
        "goodput" if trace.concurrency else "score" if graded else "share"
    )
    args.replicas = args.replicas or 1
    fleet = fleet_fields(args)
    return Problem(
        trace,
        machine,
        targets,
        objective,
        args.share,
        engine_options(args, recorded_options),
        args.short_tokens,
        host_memory_gib=args.host_memory_gib,
        replicas=fleet["replicas"],
        routing=fleet["routing"],
        ranks=fleet["lock_step_ranks"],
    )
