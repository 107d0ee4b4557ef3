import re
from pathlib import Path

from patcher.lab.engine.wheels import stock_tree
from patcher.policy.engine.support import SAFE_SCHEDULERS
from patcher.rewrite.releases import TESTED_RELEASES

from .audit import REVIEWED, findings, unreviewed


def test_the_newest_release_has_only_reviewed_readers_and_subclasses():
    found = set(findings(stock_tree(TESTED_RELEASES[-1]) / "vllm"))
    assert found <= set(REVIEWED)
    assert any("deepseek_v41" in finding for finding in found)


def test_a_new_reader_and_a_new_subclass_are_found(tmp_path):
    (tmp_path / "new.py").write_text(
        "from vllm.v1.core.sched.async_scheduler import AsyncScheduler as Base\n"
        "class Mine(Base):\n"
        "    def cap(self): return getattr(self.config, 'long_prefill_token_threshold')\n"
    )
    assert unreviewed(tmp_path) == ["new.py reads T in cap", "new.py subclasses as Mine"]


def test_the_policy_trusts_exactly_the_subclasses_reviewed_as_safe():
    safe = {
        finding.split()[-1]
        for finding, verdict in REVIEWED.items()
        if "subclasses" in finding and verdict.startswith("safe")
    }
    assert {name.rpartition(".")[2] for name in SAFE_SCHEDULERS} == safe | {"Scheduler"}


def test_the_support_table_has_every_tested_release():
    page = (Path(__file__).parents[2] / "docs/support.md").read_text()
    assert tuple(re.findall(r"^\| ([\d.]+) \| \d+ passed", page, re.MULTILINE)) == TESTED_RELEASES
