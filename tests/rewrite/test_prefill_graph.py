"""The second model runner's choice of graph, with the code that the patch leaves in the wheel."""

import ast
from types import SimpleNamespace as Fake

import numpy as np
import pytest

from patcher.lab.engine.trees import patched_tree
from patcher.lab.engine.wheels import stock_tree
from patcher.rewrite.rules.prefill_graph import DRAFT, NEW_RUNNER

from .drift import definition

CHUNK = 3  # what a decode takes with two speculative tokens
# Prompt tokens computed, of 100. Rows are not in the batch's order.
COMPUTED = {"idle": 0, "decode": 100, "other decode": 100, "first chunk": 0, "last chunk": 97}


def choice(tree, rule, variable, **names):
    """Runs the method from its shape test for as long as it is about that variable."""
    package = tree / "vllm"
    shapes = (package / "v1/worker/gpu/cudagraph_utils.py").read_text()
    body = definition((package / rule.file).read_text(), rule.edits[0].scope).body
    assigning = [
        statement
        for statement in body
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and node.id == variable and isinstance(node.ctx, ast.Store)
    ]
    module = ast.Module([definition(shapes, "get_uniform_token_count"), *assigning], [])
    exec(compile(module, rule.file, "exec"), names)
    return names[variable]


def runner_and_drafter(tree, batch, hybrid=True, dummy_run=False):
    model_config = Fake(is_hybrid=hybrid)
    states = Fake(
        req_id_to_index={name: row for row, name in enumerate(COMPUTED)},
        num_computed_prefill_tokens=np.array(list(COMPUTED.values())),
        prefill_len=Fake(np=np.full(len(COMPUTED), 100)),
    )
    tokens = CHUNK * len(batch)
    names = {
        "self": Fake(
            model_config=model_config,
            vllm_config=Fake(model_config=model_config),
            req_states=states,
        ),
        "scheduler_output": Fake(num_scheduled_tokens=dict.fromkeys(batch, CHUNK)),
        "input_batch": Fake(
            num_tokens=tokens,
            is_prefilling_np=np.array([COMPUTED.get(r, 100) < 100 for r in batch]),
        ),
        "dummy_run": dummy_run,
        "num_reqs": len(batch),
        "num_toks": tokens,
        "max_query_len": CHUNK,
    }
    return (
        choice(tree, NEW_RUNNER, "uniform_tok_count", **names),
        choice(tree, DRAFT, "uniform_token_count", **names),
    )


@pytest.mark.parametrize("chunk", ["first chunk", "last chunk"])
def test_a_hybrid_models_chunk_is_no_longer_taken_for_a_decode(chunk):
    stock = stock_tree("0.24.0")
    assert runner_and_drafter(stock, ["decode", chunk]) == (CHUNK, CHUNK)
    assert runner_and_drafter(patched_tree(stock), ["decode", chunk]) == (None, None)


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (["other decode", "decode"], {}),
        (["decode", "last chunk"], {"hybrid": False}),
        (["_dummy_req_0"], {"dummy_run": True}),
    ],
)
def test_every_other_batch_keeps_its_graph(batch, options):
    tree = patched_tree(stock_tree("0.24.0"))
    assert runner_and_drafter(tree, batch, **options) == (CHUNK, CHUNK)
