"""What `adaptive` must do where a step's time jumps beyond the largest CUDA graph."""

from .referee import Referee

# The policy's constants, stated again so that a change to one is noticed.
LEAST_CHUNK, STEPS_TO_MEASURE, FIRST_GAP = 32, 5, 256


class GraphReferee(Referee):
    def __init__(self, scenario, server, tally):
        super().__init__(scenario, server, tally, "adaptive")
        self.steps_with_a_prefill = self.steps_just_beyond = 0

    def check_policy(self):
        """A step just beyond the largest graph pays a whole launch for next to nothing."""
        step, scenario = self.step, self.scenario
        self.steps_with_a_prefill += bool(step.chunks)
        largest, tokens = scenario.largest_graph, sum(step.tokens.values())
        fits = largest - len(step.decodes) >= LEAST_CHUNK and not scenario.shape.hybrid
        if not (fits and largest < tokens <= largest + LEAST_CHUNK):
            return
        sizes, context = step.tokens.values(), step.starts.values()
        if 3 * scenario.cost.step_seconds(sizes, context) < scenario.launch_ms / 1000:
            self.steps_just_beyond += 1
            rounds = 1 + self.steps_with_a_prefill // FIRST_GAP
            allowed = rounds * (STEPS_TO_MEASURE + self.server.max_in_flight)
            self.require(self.steps_just_beyond <= allowed, "graphs: stayed just beyond them")
