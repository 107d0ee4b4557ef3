"""Time to build every token prompt of a trace, and to summarise as many results.

Run from the checkout: python -m benchmarks.speed.prompts_and_summary TRACE
"""

import argparse
import random
import time
from array import array

from patcher.lab.results import RequestResult, Targets
from patcher.lab.results.summarise import summarise
from patcher.lab.workload import PromptBuilder, Request, load_trace


def random_result(request: Request, rng: random.Random) -> RequestResult:
    gaps = array("f", (rng.expovariate(50) for _ in range(request.output_tokens - 1)))
    first_s = request.arrival_s + rng.expovariate(1)
    return RequestResult(
        request.id,
        request.arrival_s,
        request.prompt_tokens,
        first_token_s=first_s,
        finish_s=first_s + sum(gaps),
        gaps_s=gaps,
        output_tokens=request.output_tokens,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    trace = load_trace(parser.parse_args().trace)

    start = time.perf_counter()
    builder = PromptBuilder(trace, range(1000, 32000))
    tokens = sum(len(builder.token_ids(request)) for request in trace.requests)
    print(f"{tokens:,} prompt tokens built in {time.perf_counter() - start:.2f} s")

    rng = random.Random(0)
    results = [random_result(request, rng) for request in trace.requests]
    gaps = sum(len(result.gaps_s) for result in results)
    start = time.perf_counter()
    summarise(results, "modelled", Targets(ttft_ms=1000, tpot_ms=50))
    print(f"{gaps:,} gaps summarised in {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
