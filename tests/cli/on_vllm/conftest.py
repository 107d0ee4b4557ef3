from tests.policy.on_vllm.conftest import *  # noqa: F403 - its fixtures and hook
