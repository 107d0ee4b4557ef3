"""What must hold of a scenario. Each property takes it, and the tally that `search` keeps."""

from dataclasses import replace
from tempfile import NamedTemporaryFile
from unittest import mock

from vllm._prefill.server.live_file import LiveFile

from patcher.sim.regret.bound import STOCK_BUDGET, shares_of_bound

from .adaptive_referee import AdaptiveReferee
from .playback import Playback
from .referee import Referee
from .slots_referee import SlotsReferee


def slots_rules(scenario, tally):
    SlotsReferee(scenario, scenario.server(**scenario.knobs("slots")), tally).judge()


def adaptive_rules(scenario, tally):
    return AdaptiveReferee(scenario, scenario.server(**scenario.knobs("adaptive")), tally).judge()


def shared_rules(scenario, tally):
    for policy in ("slots", "adaptive"):
        Referee(scenario, scenario.server(**scenario.knobs(policy)), tally, policy).judge()


def holding_rules(scenario, tally):
    """The tier's loads start in an order of vLLM's own."""
    if scenario.tier_tokens:
        Referee(scenario, scenario.server(**scenario.knobs("adaptive")), tally, "adaptive").judge()
    else:
        adaptive_rules(scenario, tally)


def live_rules(scenario, tally):
    with NamedTemporaryFile(suffix=".yaml") as file, mock.patch.object(LiveFile, "watch"):
        server = scenario.server(prefill_live_profile=file.name)
        Referee(scenario, server, tally, "stock").judge()


def adaptive_rules_and_bound(scenario, tally):
    """With the flags unset, the patched scheduler is stock's."""
    ours = adaptive_rules(scenario, tally).times()
    stock = replace(scenario, budget=STOCK_BUDGET)
    for name, share in shares_of_bound(ours, Playback(stock, stock.server()).run().times()).items():
        tally.require(share <= 1, f"bound: {name}")
