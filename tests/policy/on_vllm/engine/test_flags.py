"""Every flag that the patch adds reaches the scheduler's config, and not the compile cache."""

import copy

from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from patcher.lab.engine.core import ModelShape, build_config
from patcher.rewrite.rules.new_fields import NEW_FIELDS


def test_the_flags_reach_the_scheduler_config(tmp_path):
    (tmp_path / "live.yaml").write_text("format: 1\n")
    values = {
        "prefill_policy": "adaptive",
        "target_itl_ms": 50.5,
        "target_ttft_ms": 900.5,
        "min_target_itl_ms": 20.5,
        "min_target_ttft_ms": 300.5,
        "max_cold_wait_s": 7.5,
        "tenant_header": "x-tenant",
        "tenant_weights": "a=3,B=0.5",
        "prefill_trial_minutes": 1.5,
        "record_trace": str(tmp_path),
        "prefill_live_profile": str(tmp_path / "live.yaml"),
    }
    line = [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]
    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args([*line, "--shed-late"])
    arguments = EngineArgs.from_cli_args(parsed)
    values["shed_late"] = True
    config = build_config(ModelShape(), **{name: getattr(arguments, name) for name in values})
    assert {name: getattr(config.scheduler_config, name) for name in values} == values


def test_no_new_field_changes_the_compile_cache_key():
    def key(config):
        return (getattr(config, "compile_factors", None) or config.compute_hash)()

    config = build_config(ModelShape()).scheduler_config
    changed = copy.copy(config)
    for field in NEW_FIELDS:
        setattr(changed, field.name, 12345)
    assert key(changed) == key(config)
    changed.max_num_batched_tokens += 1
    assert key(changed) != key(config)
