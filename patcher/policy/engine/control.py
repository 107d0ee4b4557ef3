"""Works out the policy that a scheduler's configuration asks for, at start and on a change."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..adaptive.planner import Adaptive
from ..adaptive.step_time import StepTimeModel
from ..config import Config, is_in_use, policy_name
from ..features.catalogue import FEATURES
from ..log import logger
from ..recorder.header import knobs_in_force
from ..recorder.hooks import Recorder
from ..slots import Slots
from ..step.planner import Planner
from ..step.policy import PrefillPolicy
from ..vllm_view.graphs import Graphs
from ..vllm_view.release import Release, Scheduler
from .live import LiveProfile, Rejected
from .outcomes import Outcomes
from .settings import check_supported
from .trial import Trial


class PrefillControl:
    def __init__(self, scheduler: Scheduler, on_failure: Callable[[Exception], None]) -> None:
        """`on_failure` hears of errors on the thread that watches the live profile."""
        self.live: LiveProfile | None = None
        # It outlives a policy, so that one that comes back need not learn the machine again.
        self.model: StepTimeModel | None = None
        self._scheduler = scheduler
        self._gains: Counter[str] = Counter()
        self._settings: dict[str, float] = {}
        check_supported(scheduler.vllm_config)
        knobs = scheduler.scheduler_config
        if path := knobs.prefill_live_profile:
            self.live = LiveProfile(Path(path), scheduler)
            self.live.apply_first()
            self.live.file.watch(on_failure)
        # A server that uses nothing of ours has none of our metrics.
        self.is_in_use = is_in_use(vars(knobs))

    def apply_live_profile(self) -> bool:
        """Whether the knobs have changed."""
        if self.live is None:
            return False
        self.live.drain()
        if not self.live.has_changed:
            return False
        try:
            self.live.apply()
        except Rejected as why:
            logger.warning("vllm-prefill: %s Nothing has changed.", why)
            self._gains["live_changes/rejected"] += 1
            return False
        self._gains["live_changes/applied"] += 1
        return True

    def announce(self) -> Config:
        config = Config.of(self._scheduler)
        if self.live:
            config = replace(config, max_num_seqs=self.live.limits["max_num_seqs"])
        if config.policy != policy_name(self._scheduler.scheduler_config):
            logger.warning("vllm-prefill: vLLM turned chunked prefill off, so no policy runs.")
        logger.info("vllm-prefill: %s", config.log_line())
        if config.policy == "slots":
            all_long = config.max_long_partial_prefills == config.max_num_partial_prefills
            logger.info(
                "vllm-prefill: under slots, --long-prefill-token-threshold says which prompts are "
                "long, and never caps a chunk.%s",
                " It does nothing until --max-long-partial-prefills is lowered." * all_long,
            )
        if self.model:
            self.model.set_budget(config.max_num_batched_tokens)
        self._settings = {f"setting/{name}": value for name, value in config.knobs().items()}
        return config

    def forget_trial(self) -> None:
        """So that no later change of the knobs starts it again."""
        self._scheduler.scheduler_config.prefill_trial_minutes = None
        self._settings["setting/trial_minutes"] = 0

    def recorded_knobs(self) -> dict[str, object]:
        return knobs_in_force(self._scheduler, self.live.limits if self.live else {})

    def reconfigures(self, policy: PrefillPolicy | None, config: Config | None) -> bool:
        """Whether the running policy can take these knobs, and has. None asks for stock."""
        if policy and config and policy.planner.config.policy == config.policy:
            policy.reconfigure(config)
            return True
        if policy:
            self._gains.update(policy.take_gains())
        return False

    def new_policy(self, config: Config, clock: Callable[[], float]) -> PrefillPolicy | None:
        scheduler = self._scheduler
        if config.policy == "stock":
            return None
        if scheduler.vllm_config.model_config.runner_type == "pooling":
            # Older releases keep room for a sampled token, which pooling never has. A chunked
            # prompt of exactly the model length would then never get its last token.
            scheduler.num_sampled_tokens_per_step = 0
        release = Release(scheduler)
        return PrefillPolicy(scheduler, release, self._planner(release, config), clock)

    def take_metrics(
        self, policy: PrefillPolicy | None, *parts: Recorder | Outcomes | Trial | None
    ) -> dict[str, float]:
        if not self.is_in_use:
            return {}
        report, self._settings = self._settings | self._gains, {}
        # Added, as the policy before this one may have left gains in the same series.
        for name, value in policy.take_metrics().items() if policy else ():
            report[name] = value + self._gains[name]
        self._gains.clear()
        for part in filter(None, parts):
            report |= part.take_metrics()
        return report

    def _planner(self, release: Release, config: Config) -> Planner:
        if config.policy == "slots":
            return Slots(config)
        graphs = Graphs.of(self._scheduler.vllm_config)
        self.model = self.model or StepTimeModel(config.max_num_batched_tokens, graphs)
        return Adaptive(self._scheduler, release, config, self.model, FEATURES)
