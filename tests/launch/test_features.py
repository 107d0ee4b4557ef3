"""The host tier, the adaptive policy's further knobs, recording and the live profile."""

import pytest

from patcher.errors import UserError
from patcher.serve.knobs.resolve import resolve
from patcher.serve.launch import host_tier
from tests.launch.helpers import plan, planned

FEATURES = ["MAX_COLD_WAIT_S", "TARGET_TTFT_MS", "MIN_TARGET_TTFT_MS", "MIN_TARGET_ITL_MS"]
SHEDDING = {"TARGET_ITL_MS": "50", "TARGET_TTFT_MS": "900"}
NIXL = """m --kv-transfer-config '{"kv_connector": "NixlConnector"}'"""


@pytest.fixture
def profile(tmp_path):
    def write(text):
        (tmp_path / "mine.yaml").write_text(text)
        return str(tmp_path / "mine.yaml")

    return write


@pytest.mark.parametrize("variable", FEATURES)
def test_a_feature_reaches_vllm_under_adaptive(variable):
    flag = "--" + variable.lower().replace("_", "-")
    assert f"{flag} 7.5" in planned("m", PROFILE="adaptive", **{variable: "7.5"})


@pytest.mark.parametrize("variable", [*FEATURES, "SHED_LATE"])
@pytest.mark.parametrize("name", ["", "trace-round1"])
def test_a_feature_is_refused_under_another_policy(variable, name):
    with pytest.raises(UserError, match=f"{variable}=1 .* needs the adaptive policy"):
        plan("m", PROFILE=name, **{variable: "1"})


def test_a_profiles_features_yield_with_its_policy(profile):
    path = profile("target_itl_ms: 50\ntarget_ttft_ms: 900\nshed_late: true\nmax_cold_wait_s: 9")
    assert planned("m", PROFILE=path, MAX_NUM_PARTIAL_PREFILLS="2") == (
        "m --max-num-partial-prefills 2"
    )


@pytest.mark.parametrize(
    ("arguments", "value", "flag"),
    [
        ("m", "1", "--shed-late"),
        ("m", "True", "--shed-late"),
        ("m", "off", "--no-shed-late"),
        ("--shed-late m", "0", "--shed-late"),
        ("m --shed_late --no-shed-late", "1", "--no-shed-late"),
    ],
)
def test_shedding_is_a_switch(arguments, value, flag):
    assert planned(arguments, SHED_LATE=value, **SHEDDING) == (
        f"m --prefill-policy adaptive --target-itl-ms 50 --target-ttft-ms 900 {flag}"
    )


def test_a_typed_switch_beats_the_config_file(profile):
    command = plan(f"m --no-shed-late --config {profile('shed-late: true')}", **SHEDDING).command
    assert "--no-shed-late" in command


def test_shedding_needs_a_target_only_when_on():
    assert plan("m", PROFILE="trace-round1", SHED_LATE="0").settings.policy == "slots"
    with pytest.raises(UserError, match="set TARGET_TTFT_MS"):
        plan("m", PROFILE="adaptive", SHED_LATE="1")


@pytest.mark.parametrize(
    ("arguments", "size", "expected"),
    [
        ("m", "0.5", "m --kv-offloading-size 0.5 --enable-prefix-caching"),
        (
            "m --no-enable-prefix-caching",
            "1",
            "m --kv-offloading-size 1 --no-enable-prefix-caching",
        ),
        ("m --kv-offloading-size 2", "1", "m --kv-offloading-size 2"),
        ("m", "0", "m"),
    ],
)
def test_the_host_tier_is_vllms_own_flag(arguments, size, expected):
    assert planned(arguments, KV_OFFLOAD_GIB=size) == expected


def test_the_host_tier_never_replaces_another_connector(profile):
    with pytest.raises(UserError, match="replace the NixlConnector"):
        plan(NIXL, KV_OFFLOAD_GIB="1")
    assert planned(NIXL, PROFILE=profile("kv_offload_gib: 1")) == NIXL


def test_a_tier_without_room_is_warned_of(monkeypatch):
    assert plan("m", KV_OFFLOAD_GIB="0.001").settings.warnings == []
    [warning] = plan("m -dp 4", KV_OFFLOAD_GIB="100000").settings.warnings
    assert "takes 400000 GiB, and this host has" in warning
    monkeypatch.setattr(host_tier, "SHARED_MEMORY", host_tier.Path("/proc"))  # Never has room.
    [warning] = plan("m", KV_OFFLOAD_GIB="0.001").settings.warnings
    assert "raise SHM_SIZE" in warning


def test_recording_and_a_live_profile_need_no_policy_and_are_no_knobs(profile):
    environ = {"RECORD_TRACE": "/traces", "LIVE_PROFILE": profile("target_itl_ms: 30")}
    launch = plan("m", **environ)
    assert launch.command[3:] == [
        *("--record-trace", "/traces"),
        *("--prefill-live-profile", environ["LIVE_PROFILE"]),
    ]
    assert launch.settings.notes[0].endswith("overrides these now: TARGET_ITL_MS=30")
    assert resolve({}, environ).values() == {}


@pytest.mark.parametrize(
    ("arguments", "environ", "message"),
    [
        ("", {"RECORD_TRACE": "1"}, "RECORD_TRACE is '1'; set it to a path"),
        ("", {"LIVE_PROFILE": "missing.yaml"}, "LIVE_PROFILE missing.yaml cannot be read"),
        ("", {"SHED_LATE": "maybe"}, "set it to 1 or 0"),
        ("--shed-late=0", {"PORT": "1"}, "takes no value"),
        ("", {"KV_OFFLOAD_GIB": "64GB"}, "such as 64, or 0 for none"),
    ],
)
def test_bad_input(arguments, environ, message):
    with pytest.raises(UserError, match=message):
        plan(arguments, **environ)


def test_tenants_reach_vllm():
    command = planned(
        "m", PROFILE="adaptive", TENANT_HEADER="X-Team", TENANT_WEIGHTS="a=3, YQ===.5"
    )
    assert "--tenant-header x-team --tenant-weights a=3,YQ===0.5" in command


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PROFILE": "stock"}, "TENANT_HEADER=x-team .* needs the adaptive policy"),
        ({"TENANT_HEADER": "", "TENANT_WEIGHTS": "a=3"}, "set TENANT_HEADER"),
        *(({"TENANT_HEADER": bad}, "an HTTP header") for bad in ("x-team:", "a b", "é", "1")),
        *(({"TENANT_WEIGHTS": bad}, "pairs") for bad in ("a", "a:3", "=3", "a=3,", "a=3 b=1")),
        *(({"TENANT_WEIGHTS": f"a={bad}"}, "from 0.000001") for bad in (0, -1, "inf", "nan", "")),
        ({"TENANT_WEIGHTS": "a=3,b=1,a=3"}, "name a only once"),
        ({"TENANT_WEIGHTS": "*=3"}, "not named has 1"),
        ({"TENANT_WEIGHTS": "a" * 257 + "=3"}, "at most 256 bytes"),
    ],
)
def test_tenants_that_cannot_work_are_refused(variables, message):
    with pytest.raises(UserError, match=message):
        plan("m", **{"PROFILE": "adaptive", "TENANT_HEADER": "x-team"} | variables)


def test_a_trial_needs_a_policy_and_a_folder():
    with pytest.raises(UserError, match=r"TRIAL_MINUTES=120 .* needs a policy to try"):
        plan("m", TRIAL_MINUTES="120", RECORD_TRACE="/mine")
    with pytest.raises(UserError, match=r"TRIAL_MINUTES=120 .* set RECORD_TRACE"):
        plan("m", TRIAL_MINUTES="120", PROFILE="adaptive")
    command = planned("m", TRIAL_MINUTES="120", PROFILE="adaptive", RECORD_TRACE="/mine")
    assert "--prefill-trial-minutes 120 --record-trace /mine" in command


def test_the_deployments_folder_is_used_only_by_a_trial_that_has_none(profile):
    def folder(**variables):
        launch = plan("m", PROFILE="adaptive", PREFILL_TRIAL_FOLDER="/traces", **variables)
        return launch.settings.values().get("record_trace")

    assert folder(TRIAL_MINUTES="120") == "/traces"
    assert folder(TRIAL_MINUTES="120", RECORD_TRACE="/mine") == "/mine"
    assert folder(LIVE_PROFILE=profile("trial_minutes: 0")) == "/traces"
    assert folder(LIVE_PROFILE=profile("target_itl_ms: 50")) is None
    assert folder(TRIAL_MINUTES="0") is None
    assert folder() is None


def test_only_a_live_profile_may_hold_a_trial(profile):
    with pytest.raises(UserError, match="remove it, and set TRIAL_MINUTES"):
        plan("m", PROFILE=profile("trial_minutes: 5"))
