"""On an untested release, what no longer fits costs its feature and nothing else."""

import json

import pytest

from patcher.cli.main import main
from patcher.rewrite.edits import CORE, OLD_MODEL_RUNNER, SCHEDULER, STAT_LOGGERS
from patcher.rewrite.payload import FEATURES_FILE
from patcher.rewrite.record import RECORD_FILE
from patcher.rewrite.rules import RULES, RULES_BY_FILE, request_targets

from . import drift
from .test_patch import UPSTREAM
from .trees import Tree

# The number that each wheel goes by here. The first comes before every backport's fix.
UNTESTED = {"0.24.0": "0.24.1", "0.36.0": "0.37.0"}


def untested(release, root):
    return Tree.stock(release, root).call_it(UNTESTED[release])


def footholds():
    """Each anchor, and each definition that is wrapped or appended to, with who relies on it."""
    cases = {}
    for release in UNTESTED:
        due = [rule for rule in RULES if rule.name not in UPSTREAM[release]]
        for rule in due:
            for edit in rule.edits:
                if edit.scope and not edit.where_present:
                    place = (rule.file, edit.scope, edit.anchor)
                    cases.setdefault(place, (release, {r.feature for r in due if uses(r, *place)}))
    return [
        pytest.param(*place, *case, id=f"{place[1]}: {' '.join(place[2].split())}")
        for place, case in sorted(cases.items())
    ]


def uses(rule, file, scope, anchor):
    if anchor:
        return rule.file == file and any((e.scope, e.anchor) == (scope, anchor) for e in rule.edits)
    parts = (*rule.edits, *rule.needs)
    return rule.file == file and any(f"{part.scope}.".startswith(f"{scope}.") for part in parts)


def assert_costs(tree, release, features):
    before = tree.snapshot()
    report = tree.run()
    if CORE in features:
        assert report["exit_code"] == 4
        assert any(f"rule {r.name} does" in report["error"] for r in RULES if r.feature == CORE)
        assert tree.snapshot() == before
        return
    assert report["exit_code"] == 0
    assert set(report["left_out"]) == features
    gone = [rule for rule in RULES if rule.feature in features]
    usual = {r.name: "upstream" if r.name in UPSTREAM[release] else "applied" for r in RULES}
    assert report["rules"] == usual | {rule.name: "left-out" for rule in gone}
    for rule in gone:
        path = tree.package / rule.file
        for edit in rule.edits:
            if edit.scope and path.exists():
                code = max(map(str.strip, edit.code.splitlines()), key=len)
                stock = before[f"vllm/{rule.file}"][1].decode()
                assert path.read_text().count(code) == stock.count(code)
    written = {"__package__": "patcher.policy"}
    exec((tree.package / FEATURES_FILE).read_text(), written)
    assert written["LEFT_OUT"] == tuple(sorted(features))
    checked = tree.run("--check")
    assert (checked["exit_code"], checked["left_out"]) == (0, report["left_out"])
    assert tree.code("--revert") == 0
    assert tree.snapshot() == before


@pytest.mark.parametrize(("file", "scope", "anchor", "release", "features"), footholds())
def test_each_anchor_taken_away(file, scope, anchor, release, features, tmp_path):
    tree = untested(release, tmp_path)
    if anchor:
        drift.move_into_a_helper(tree.package / file, scope, anchor)
    else:
        drift.rename(tree.package / file, scope)
    assert_costs(tree, release, features)


def test_every_optional_file_gone_at_once_leaves_the_core(tmp_path):
    tree = untested("0.36.0", tmp_path)
    for name, rules in RULES_BY_FILE.items():
        if name != "envs.py" and all(rule.feature != CORE for rule in rules):
            (tree.package / name).unlink(missing_ok=True)
    assert_costs(tree, "0.36.0", {"drain", "metrics", "refusals", "request-targets"})


@pytest.mark.parametrize(
    ("file", "old", "new", "features"),
    [
        (SCHEDULER, "return SchedulerStats(", "return OtherStats(", "metrics"),
        (STAT_LOGGERS, "class PrometheusStatLogger(", "class (", "metrics"),
        (
            request_targets.APP_FILE,
            "\n\n\ndef register_vllm_dev",
            "\n    return app\n\n\ndef register_vllm_dev",
            "drain refusals request-targets",
        ),
        (SCHEDULER, "def shutdown(", "async def shutdown(", "recorder"),
        (
            OLD_MODEL_RUNNER,
            "num_encoder_reqs=len(scheduler_output.scheduled_encoder_inputs),",
            "force_uniform_decode=None,",
            "prefill-graph",
        ),
        (
            SCHEDULER,
            "token_budget -= num_new_tokens\n                request.status",
            "num_new_tokens += 0\n                request.status",
            CORE,
        ),
    ],
    ids=["need", "syntax", "dead code", "coroutine", "does not compile", "cut after allocation"],
)
def test_other_ways_not_to_fit(file, old, new, features, tmp_path):
    tree = untested("0.24.0", tmp_path)
    tree.edit(tree.package / file, old, new)
    assert_costs(tree, "0.24.0", set(features.split()))


@pytest.fixture
def without_metrics(tmp_path):
    tree = untested("0.36.0", tmp_path)
    drift.rename(tree.package / STAT_LOGGERS, "PrometheusStatLogger.record")
    return tree


def test_the_text_names_the_feature_and_the_reason(without_metrics, capsys):
    said = "metrics is left out: rule metrics-export does not fit vllm/v1/metrics/loggers.py: "
    for action in (["--diff"], [], [], ["--check"]):
        assert main(["patch", "--root", str(without_metrics.root), *action]) == 0
        out, err = capsys.readouterr()
        assert (said in out, said in err) == (action != ["--diff"], action == ["--diff"])


@pytest.mark.parametrize(("version", "options"), [("0.36.0", []), ("0.37.0", ["--require-tested"])])
def test_nothing_is_left_out_of_a_release_that_must_be_tested(without_metrics, version, options):
    tree = without_metrics
    for _ in ("stock", "patched without the feature"):
        before = tree.call_it(version).snapshot()
        assert [tree.code(*options), tree.code("--require-tested")] == [4, 4]
        assert tree.snapshot() == before
        assert tree.call_it("0.37.0").code() == 0
    assert tree.call_it(version).code("--check", "--require-tested") == 4


def test_the_record_and_the_servers_copy_must_agree(without_metrics):
    tree = without_metrics
    tree.run()
    record = json.loads((tree.package / RECORD_FILE).read_text())
    assert (record["format"], list(record["left_out"])) == (1, ["metrics"])
    record["left_out"]["recorder"] = "forged"
    (tree.package / RECORD_FILE).write_text(json.dumps(record))
    assert tree.run("--check")["problems"] == [f"vllm/{FEATURES_FILE} is not patched"]


@pytest.mark.parametrize(
    ("version", "outcome"),
    [
        ("0.28.9", "applied"),
        ("0.29.0", "upstream"),
        ("0.100.0+cpu", "upstream"),
        ("0.29.0.post1", "upstream"),
        ("0.29.0rc1", "applied"),
        ("0.30.1.dev7+g1234abc", "applied"),
    ],
)
def test_a_release_number_settles_a_backport_and_otherwise_the_source_does(tree, version, outcome):
    assert tree.call_it(version).run()["rules"]["api-key"] == outcome


def test_a_development_build_of_the_newest_source_is_patched_as_the_release_is(tmp_path):
    report = Tree.stock("0.36.0", tmp_path).call_it("0.36.1.dev7").run()
    assert {rule for rule, how in report["rules"].items() if how != "applied"} == UPSTREAM["0.36.0"]
    assert report["left_out"] == {}
