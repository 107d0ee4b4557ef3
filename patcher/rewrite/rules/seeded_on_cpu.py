"""Lets a request with a seed be split on the CPU.

The old model runner samples after every chunk, and takes back the draws of an unfinished prompt
by moving the generator's offset. A CPU generator has none, so the engine dies.
https://github.com/vllm-project/vllm/blob/v0.32.0/vllm/v1/worker/gpu_model_runner.py
"""

from patcher.rewrite.edits import OLD_MODEL_RUNNER, Action, Edit, Rule

RULE = Rule(
    name="seeded-on-cpu",
    feature="seeded-on-cpu",
    fixed_in="0.34.0",
    file=OLD_MODEL_RUNNER,
    edits=(
        Edit(
            Action.INSERT_AFTER,
            "GPUModelRunner._sample",
            "sampling_metadata = self.input_batch.sampling_metadata",
            """
            self.cpu_generator_states = {
                index: generator.get_state()
                for index, generator in self.input_batch.generators.items()
                if generator.device.type == "cpu" and self.discard_request_mask.np[index]
            }
            """,
        ),
        Edit(
            Action.INSERT_BEFORE,
            "GPUModelRunner._bookkeeping_sync",
            "gen.set_offset(gen.get_offset() - 4)",
            """
            if gen.device.type == "cpu":
                gen.set_state(self.cpu_generator_states[int(i)])
                continue
            """,
        ),
    ),
)
