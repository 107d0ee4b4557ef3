"""Compose's default profile, which gives way where a profile that the user named would not."""

import pytest

from patcher.errors import UserError
from patcher.serve.launch.default_profile import VARIABLE
from tests.launch.helpers import plan, planned, run_tool

DEFAULT = {VARIABLE: "adaptive"}


def test_it_is_adaptive_with_vllms_own_limits_and_may_yield():
    assert planned("m", **DEFAULT) == (
        "m --prefill-policy adaptive --prefill-profile-knobs prefill_policy"
    )


@pytest.mark.parametrize(
    ("arguments", "environ", "cause"),
    [
        ("m", {"MAX_NUM_PARTIAL_PREFILLS": "4"}, "MAX_NUM_PARTIAL_PREFILLS=4"),
        ("m", {"MAX_NUM_PARTIAL_PREFILLS": "1"}, "MAX_NUM_PARTIAL_PREFILLS=1"),
        ("m", {"MAX_LONG_PARTIAL_PREFILLS": "1"}, "MAX_LONG_PARTIAL_PREFILLS=1"),
        ("m", {"LONG_PREFILL_TOKEN_THRESHOLD": "0"}, "LONG_PREFILL_TOKEN_THRESHOLD=0"),
        ("m", {"PREFILL_POLICY": "slots"}, "PREFILL_POLICY=slots"),
        ("m --max_long_partial_prefills=1", {}, "MAX_LONG_PARTIAL_PREFILLS=1"),
        ("m", {"EXTRA_ARGS": "--long-prefill-token-threshold 9"}, "LONG_PREFILL_TOKEN_THRESHOLD=9"),
    ],
)
def test_a_knob_of_the_slots_policy_selects_trace_round1(arguments, environ, cause):
    launch = plan(arguments, **DEFAULT | environ)
    assert launch.command == plan(arguments, PROFILE="trace-round1", **environ).command
    assert launch.settings.notes[0].startswith(f"PROFILE is unset, so {cause} ")


def test_serve_says_which_profile_it_selected():
    shown = run_tool("serve", "--print", MAX_LONG_PARTIAL_PREFILLS=1, **DEFAULT).stdout
    assert "selects the profile trace-round1 instead of adaptive" in shown


@pytest.mark.parametrize(
    ("text", "profile"),
    [("long_prefill_token_threshold: 9", "trace-round1"), ("target_itl_ms: 30", "adaptive")],
)
def test_a_live_profile_selects_as_a_variable_does(tmp_path, text, profile):
    (tmp_path / "live.yaml").write_text(text)
    launch = plan("m", LIVE_PROFILE=str(tmp_path / "live.yaml"), **DEFAULT)
    assert launch.settings.profile == profile


@pytest.mark.parametrize("profile", ["adaptive", "stock", "mixed"])
def test_a_named_profile_is_never_replaced(profile):
    environ = {"PROFILE": profile, "MAX_NUM_PARTIAL_PREFILLS": "2"}
    assert planned("m", **DEFAULT | environ) == planned("m", **environ)


def test_without_a_default_a_knob_selects_no_profile():
    assert planned("m", MAX_NUM_PARTIAL_PREFILLS="2") == "m --max-num-partial-prefills 2"


def test_stock_still_passes_the_arguments_through():
    assert plan("m --max-num-seqs many", PROFILE="stock", **DEFAULT).settings is None


def test_a_target_is_added_to_the_default():
    values = plan(TARGET_ITL_MS="50", **DEFAULT).settings.values()
    assert values == {"prefill_policy": "adaptive", "target_itl_ms": 50}


def test_a_bad_value_is_named():
    with pytest.raises(UserError, match="MAX_NUM_PARTIAL_PREFILLS is 'two'"):
        plan("m", MAX_NUM_PARTIAL_PREFILLS="two", **DEFAULT)
