"""The server that wrote a recording, as the simulator needs it."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from patcher.errors import UserError
from patcher.lab.engine.shape import ModelShape
from patcher.lab.sim.calibration.fit_steps import fit_steps
from patcher.lab.sim.calibration.reach import describe_measurements
from patcher.lab.sim.cost import DefaultGraphs, Machine
from patcher.lab.sim.cost_file import CostFile
from patcher.lab.workload.recording_files import Block, Header, Recording
from patcher.rewrite.install import find_install
from patcher.rewrite.releases import TESTED_RELEASES
from patcher.serve.knobs.resolve import resolve
from patcher.serve.knobs.settings import Settings
from patcher.serve.knobs.table import BUDGET, CAPTURE_SIZE, KV_OFFLOAD, SEQUENCES
from patcher.serve.launch.capture import largest_graph

_WIDEST_USUAL_GAP = 16  # tokens between two graphs


@dataclass(frozen=True)
class RecordedServer:
    recording: Recording
    header: Header  # Of the setting that is taken for the current one.

    @property
    def stock_defaults(self) -> tuple[int, int]:
        return self.header.stock_defaults or (Machine.default_budget, Machine.default_sequences)

    @property
    def settings(self) -> Settings:
        return self.settings_at(None)

    def block_at(self, arrival_us: int) -> Block | None:
        """Of a trial."""
        blocks = (b for header, b in self.recording.blocks if header.engine == self.header.engine)
        return next((b for b in blocks if b.at <= arrival_us / 1e6 < b.at + b.seconds), None)

    def settings_at(self, arrival_us: int | None) -> Settings:
        """In a trial they depend on the time. What only repeats vLLM's default is left unset."""
        knobs = self.header.knobs
        if (block := self.block_at(arrival_us or 0)) and block.stock:
            knobs = {
                k: v
                for k, v in knobs.items()
                if k in (BUDGET.name, SEQUENCES.name, KV_OFFLOAD.name)
            }
        defaults = dict(zip((BUDGET.name, SEQUENCES.name), self.stock_defaults, strict=True))
        chosen = {k: v for k, v in knobs.items() if v != defaults.get(k)}
        if self._default_graphs is DefaultGraphs.BY_SEQUENCES and self.header.graph_sizes:
            largest, sizes = max(self.header.graph_sizes), defaults | knobs
            if largest != largest_graph(int(sizes[SEQUENCES.name]), int(sizes[BUDGET.name])):
                chosen[CAPTURE_SIZE.name] = largest
        return resolve(chosen, {})

    @property
    def _default_graphs(self) -> DefaultGraphs:
        sizes = self.header.graph_sizes
        if sizes == ():
            return DefaultGraphs.NONE
        is_coarse = any(above - below > _WIDEST_USUAL_GAP for below, above in pairwise(sizes or ()))
        return DefaultGraphs.COARSE_GRID if is_coarse else DefaultGraphs.BY_SEQUENCES

    @property
    def engine_options(self) -> dict[str, object]:
        names = ("async_scheduling", "scheduling_policy")
        return {name: getattr(self.header, name) for name in names}

    @property
    def vllm_version(self) -> str | None:
        """None chooses the installed vLLM, which needs no download."""
        release = self.header.vllm_version.partition("+")[0]
        try:
            if find_install().version.partition("+")[0] == release:
                return None
        except UserError:
            pass
        return release if release in TESTED_RELEASES else None

    @property
    def replicas(self) -> int:
        """The most engines that had traffic at one time. A restart is no replica."""
        first: dict[str, int] = {}
        last: dict[str, int] = {}
        for header, row in self.recording.requests:
            first.setdefault(header.engine, row.arrival)
            last[header.engine] = row.arrival + 1
        changes = sorted([*((t, 1) for t in first.values()), *((t, -1) for t in last.values())])
        return max(accumulate(change for _, change in changes))

    def cost_file(self) -> CostFile:
        header = self.header
        cost, errors = fit_steps(self.recording)
        shape = ModelShape(header.max_model_len, header.kv_tokens, header.block_size, header.hybrid)
        machine = Machine(
            f"{header.model} (recorded)",
            cost,
            shape,
            *self.stock_defaults,
            kv_bytes_per_token=header.kv_bytes_per_token,  # A file that says 0 is not loaded.
            default_graphs=self._default_graphs,
        )
        steps = [step for _, run in self.recording.step_runs for step in run]
        longest = max(new + old for step in steps for new, old in step.chunks)
        source = {
            "method": "recording",
            "model": header.model,
            "measurements": describe_measurements(len(steps), longest),
        }
        return CostFile(machine, source, errors).rounded()
