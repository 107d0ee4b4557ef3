"""Works out the policy that a scheduler's configuration asks for, at start and on a change."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from ..config import Config, policy_name
from ..features.full import FullAdaptive
from ..log import logger
from ..recorder.hooks import Recorder
from ..slots import Slots
from ..step.planner import Planner
from ..step.policy import PrefillPolicy
from ..vllm_view.release import Release, Scheduler
from .live import LiveProfile, Rejected
from .outcomes import WithOutcomes
from .settings import check_supported


class PrefillControl:
    def __init__(self, scheduler: Scheduler, on_failure: Callable[[Exception], None]) -> None:
        """`on_failure` hears of errors on the thread that watches the live profile."""
        self.live: LiveProfile | None = None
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
        self.is_in_use = bool(path or knobs.record_trace or policy_name(knobs) != "stock")

    def apply_live_profile(self) -> bool:
        """Whether the knobs have changed."""
        if self.live is None or not self.live.has_changed:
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
        if config.policy != policy_name(self._scheduler.scheduler_config):
            logger.warning("vllm-prefill: vLLM turned chunked prefill off, so no policy runs.")
        logger.info("vllm-prefill: %s", config.log_line())
        self._settings = {f"setting/{name}": value for name, value in config.knobs().items()}
        return config

    def reconfigures(self, policy: PrefillPolicy | None, config: Config) -> bool:
        """Whether the running policy can take these knobs, and has."""
        if policy and policy.planner.config.policy == config.policy:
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
        return WithOutcomes(scheduler, release, self._planner(release, config), clock)

    def take_metrics(
        self, policy: PrefillPolicy | None, recorder: Recorder | None
    ) -> dict[str, float]:
        if not self.is_in_use:
            return {}
        report, self._settings = self._settings | self._gains, {}
        self._gains.clear()
        if policy:
            report |= policy.take_metrics()
        return report | recorder.take_metrics() if recorder else report

    def _planner(self, release: Release, config: Config) -> Planner:
        if config.policy == "adaptive":
            return FullAdaptive(self._scheduler, release, config)
        all_long = config.max_long_partial_prefills == config.max_num_partial_prefills
        logger.info(
            "vllm-prefill: the threshold only tells long prompts from short and never caps a "
            "chunk%s.",
            "; it does nothing here, as every slot may hold a long prompt" * all_long,
        )
        return Slots(config)
