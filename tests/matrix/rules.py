"""Holds the rules to two promises on one release."""

import functools

from patcher.lab.engine.wheels import stock_tree
from patcher.rewrite.edits import CORE
from patcher.rewrite.errors import UnsupportedSource
from patcher.rewrite.install import UNKNOWN_VERSION
from patcher.rewrite.plan import plan_patch
from patcher.rewrite.releases import TESTED_RELEASES
from patcher.rewrite.rules import RULES, RULES_BY_FILE
from patcher.rewrite.status import read_file


def objections(version):
    try:
        return [*new_core_edits(version), *wrong_probes(version)]
    except UnsupportedSource as error:
        return [str(error)]


def new_core_edits(version):
    """The core has no alternatives: the oldest release needs every edit that a later one does."""
    made, oldest = (_plan(release, release).edits_made for release in (version, TESTED_RELEASES[0]))
    for rule in RULES:
        if rule.feature == CORE and (new := set(made[rule.name]) - set(oldest[rule.name])):
            yield f"{rule.name} needs edits {sorted(new)}, which {TESTED_RELEASES[0]} does not"


def wrong_probes(version):
    """A development build, which only its source can place, is patched as the release is."""
    by_number, by_source = _plan(version, version), _plan(version, UNKNOWN_VERSION)
    for name, made in by_number.edits_made.items():
        if by_source.edits_made.get(name) != made:
            yield f"{name}: its fixed_in and its probes disagree"


@functools.cache
def _plan(release, version):
    package = stock_tree(release) / "vllm"
    return plan_patch({name: read_file(package, name) for name in RULES_BY_FILE}, version)
