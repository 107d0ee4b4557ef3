"""An executor that lets the official wheel serve without a device or a model."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

from patcher.lab.engine.executor import SAMPLED_TOKEN, NoModelExecutor, model_output

FOLDER = Path(os.environ["STAND_IN_FOLDER"])


class SleepingExecutor(NoModelExecutor):
    """Takes 5 ms a step and 40 µs a token, on another thread, and samples where a worker would.

    It lists each new request's `extra_args` in a file, and ends no step while `pause` exists.
    """

    def _init_executor(self):
        self._device = ThreadPoolExecutor(1)
        self._prompt_lengths = {}
        self._generated = {}
        self._step = None

    def execute_model(self, scheduler_output, non_block=False):
        self._step = scheduler_output
        idle = not scheduler_output.total_num_scheduled_tokens
        return self._device.submit(lambda: EMPTY_MODEL_RUNNER_OUTPUT if idle else None)

    def sample_tokens(self, grammar_output, non_block=False):
        return self._device.submit(self._sample, self._step)

    def _sample(self, step):
        time.sleep(0.005 + 40e-6 * step.total_num_scheduled_tokens)
        while (FOLDER / "pause").exists():
            time.sleep(0.01)
        cached = step.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            computed[new.req_id] = new.num_computed_tokens
            self._prompt_lengths.setdefault(new.req_id, len(new.prompt_token_ids))
            with (FOLDER / "extra_args.jsonl").open("a") as seen:
                print(json.dumps(new.sampling_params.extra_args or {}), file=seen)
        sampled = []
        for name, count in step.num_scheduled_tokens.items():
            known = self._prompt_lengths[name] + self._generated.get(name, 0)
            samples = computed[name] + count >= known
            self._generated[name] = self._generated.get(name, 0) + samples
            sampled.append([SAMPLED_TOKEN] * samples)
        return model_output(list(step.num_scheduled_tokens), sampled)
