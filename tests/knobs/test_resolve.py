import pytest

from patcher.errors import UserError
from patcher.serve.knobs.resolve import resolve
from patcher.serve.knobs.settings import Source
from patcher.serve.knobs.table import BUDGET, LONG_SLOTS, LONG_THRESHOLD, POLICY, SEQUENCES, SLOTS
from patcher.serve.knobs.table import TARGET_ITL as TARGET


def resolved(profile, variables):
    return resolve({}, {knob.variable: str(value) for knob, value in variables.items()}, profile)


@pytest.fixture
def adaptive_profile(tmp_path):
    path = tmp_path / "adaptive.yaml"
    path.write_text("prefill_policy: adaptive\ntarget_itl_ms: 40\n")
    return str(path)


def test_command_line_then_environment_then_profile():
    settings = resolve(
        {"max_num_seqs": 8, "max_num_batched_tokens": None, "unrelated": "x"},
        {"PROFILE": "trace-round1", "MAX_NUM_SEQS": "16", "MAX_NUM_BATCHED_TOKENS": "2K"},
    )
    assert [(s.value, s.source) for s in map(settings.get, (SEQUENCES, BUDGET, SLOTS))] == [
        (8, Source.COMMAND_LINE),
        (2048, Source.ENVIRONMENT),
        (2, Source.PROFILE),
    ]
    assert settings.notes == ["MAX_NUM_SEQS=16 (environment) is overridden by --max-num-seqs 8"]


@pytest.mark.parametrize("empty", ["", " ", "\r", '""'])
def test_empty_means_unset(empty):
    assert resolved("trace-round1", {SEQUENCES: empty}).value(SEQUENCES) == 48
    assert resolve({}, {"PROFILE": empty}).values() == {}


@pytest.mark.parametrize(
    ("variables", "changes"),
    [
        ({SLOTS: 1}, {LONG_SLOTS: 1, LONG_THRESHOLD: 0}),
        ({SLOTS: 1, LONG_THRESHOLD: 512}, {LONG_SLOTS: 1}),
        ({SLOTS: 4}, {}),
        ({LONG_SLOTS: 3}, {SLOTS: 3}),
        ({BUDGET: 32}, {SEQUENCES: 32}),
        ({SEQUENCES: 5000}, {BUDGET: 5000}),
    ],
)
def test_the_profile_yields_and_says_so(variables, changes):
    settings = resolved("trace-round1", variables)
    expected = {knob.name: value for knob, value in (variables | changes).items()}
    assert settings.values() == resolved("trace-round1", {}).values() | expected
    assert [note.partition("=")[0] for note in settings.notes] == [k.variable for k in changes]


@pytest.mark.parametrize(
    "variables", [{TARGET: 50}, {POLICY: "adaptive"}, {TARGET: 50, POLICY: "adaptive"}]
)
def test_an_explicit_adaptive_policy_displaces_the_profiles_slots(variables):
    settings = resolved("trace-round1", variables)
    assert set(settings.by_knob) == {BUDGET, SEQUENCES, POLICY, *variables}
    assert settings.policy == "adaptive"
    assert settings.get(POLICY).explicit


@pytest.mark.parametrize(
    "variables", [{SLOTS: 2}, {SLOTS: 1, LONG_THRESHOLD: 9}, {LONG_THRESHOLD: 9}, {POLICY: "slots"}]
)
def test_explicit_slots_displace_an_adaptive_profile(adaptive_profile, variables):
    settings = resolved(adaptive_profile, variables)
    assert set(settings.by_knob) == set(variables)
    assert "turns off the adaptive policy" in settings.warnings[0]


def test_a_threshold_of_0_leaves_an_adaptive_profile_on(adaptive_profile):
    assert resolved(adaptive_profile, {LONG_THRESHOLD: 0}).policy == "adaptive"


def test_adaptive_is_complete_by_itself():
    assert resolved(None, {POLICY: "adaptive"}).values() == {"prefill_policy": "adaptive"}


def test_an_explicit_policy_takes_the_profiles_target(adaptive_profile):
    assert resolved(adaptive_profile, {POLICY: "adaptive"}).value(TARGET) == 40


@pytest.mark.parametrize(
    ("variables", "fix"),
    [
        ({SLOTS: 2, LONG_SLOTS: 3}, "set MAX_LONG_PARTIAL_PREFILLS to 2 or less"),
        ({BUDGET: 8, SEQUENCES: 9}, "MAX_NUM_BATCHED_TOKENS to 9 or more"),
        ({TARGET: 50, SLOTS: 2}, "TARGET_ITL_MS=50 .* MAX_NUM_PARTIAL_PREFILLS=2 .* unset one"),
        ({POLICY: "adaptive", LONG_THRESHOLD: 9}, "THRESHOLD=9 .* unset one"),
        ({TARGET: 50, POLICY: "slots"}, "PREFILL_POLICY=slots .* unset one"),
    ],
)
@pytest.mark.parametrize("profile", [None, "trace-round1"])
def test_explicit_values_conflict(profile, variables, fix):
    with pytest.raises(UserError, match=fix):
        resolved(profile, variables)


def test_long_slots_need_slots():
    with pytest.raises(UserError, match="set MAX_NUM_PARTIAL_PREFILLS to 2 or more"):
        resolved("stock", {LONG_SLOTS: 2})


def test_stock_warns_only_when_a_policy_stays_on():
    assert resolved("stock", {BUDGET: 2048, LONG_THRESHOLD: 512}).notes == []
    [note] = resolved("stock", {SLOTS: 2}).notes
    assert "slots policy is on because of MAX_NUM_PARTIAL_PREFILLS=2" in note
