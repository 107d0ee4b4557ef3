"""What must hold of a scenario. Each property takes it, and the tally that `search` keeps."""

from tempfile import NamedTemporaryFile
from unittest import mock

from vllm._prefill.engine.live_file import LiveFile

from .adaptive_referee import AdaptiveReferee
from .graph_referee import GraphReferee
from .playback import Playback
from .referee import Referee
from .slots_referee import SlotsReferee
from .tenant_referee import TenantReferee


def slots_rules(scenario, tally):
    SlotsReferee(scenario, scenario.server(**scenario.knobs("slots")), tally).judge()


def adaptive_rules(scenario, tally):
    AdaptiveReferee(scenario, scenario.server(**scenario.knobs("adaptive")), tally).judge()


def graph_rules(scenario, tally):
    GraphReferee(scenario, scenario.server(**scenario.knobs("adaptive")), tally).judge()


def shared_rules(scenario, tally):
    for policy in ("slots", "adaptive"):
        Referee(scenario, scenario.server(**scenario.knobs(policy)), tally, policy).judge()


def video_rules(scenario, tally):
    """While a video has the encoder cache, no two steps in a row go without a chunk."""
    server = scenario.server(**scenario.knobs("adaptive"))
    wasted = []

    def watch(throttled):
        was_reading = "0" in server.partial() and server.requests["0"].num_computed_tokens > 20
        prompts = [
            n for n, r in server.requests.items() if r.num_computed_tokens < r.num_prompt_tokens
        ]
        tokens = server.schedule(throttled).tokens
        wasted.append(was_reading and tokens.keys().isdisjoint(prompts))
        tally.require(wasted[-2:] != [True, True], "declined: two steps were wasted")

    Playback(scenario, server).run(watch)


def tenant_rules(scenario, tally):
    TenantReferee(scenario, scenario.server(**scenario.knobs("adaptive")), tally).judge()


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
