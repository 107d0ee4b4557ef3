"""With chunked prefill off, a prompt is never split. Stock gets this right from 0.34."""

from dataclasses import replace

from tests.policy.on_vllm.harness import DENSE, Server, image, slots

SMALL = replace(DENSE, max_model_len=384, kv_tokens=4096)
FIXED_UPSTREAM = (0, 34)


def first_step_under_a_threshold(**arguments):
    server = Server(
        SMALL, 384, enable_chunked_prefill=False, long_prefill_token_threshold=32, **arguments
    )
    server.submit("a", 100)
    server.submit("b", 100)
    return server.step()


def two_images(**arguments):
    server = Server(SMALL, 384, enable_chunked_prefill=False, **arguments)
    server.give_encoder(384)
    for name in "ab":
        server.submit(name, 300, mm_features=[image(name, 10, 256)])
    return [step for step in server.run() if step]


def test_the_threshold_is_ignored(stock, release):
    assert first_step_under_a_threshold() == {"a": 100, "b": 100}
    on_stock = first_step_under_a_threshold(**stock())
    assert on_stock == dict.fromkeys("ab", 100 if release >= FIXED_UPSTREAM else 32)


def test_a_full_encoder_cache_defers_the_whole_request(stock, release):
    assert two_images(async_scheduling=True) == [{"a": 300}, {"b": 300}]
    on_stock = two_images(**stock(async_scheduling=True))
    if release < FIXED_UPSTREAM:
        assert on_stock == [{"a": 300}, {"b": 10}, {"b": 290}]


def test_a_deferred_request_gives_back_its_references_and_compute_budget():
    server = Server(replace(SMALL, max_model_len=1024), 1024, enable_chunked_prefill=False)
    server.give_encoder(384)
    server.submit("a", 300, mm_features=[image("shared", 10, 256)])
    features = [image("shared", 10, 256), image("small", 270, 20), image("large", 300, 108)]
    server.submit("b", 420, mm_features=features)
    server.scheduler.max_num_encoder_input_tokens = 300
    batch = server.schedule()
    assert batch.tokens == {"a": 300}
    assert batch.output.scheduled_encoder_inputs == {"a": [0]}
    assert not server.scheduler.encoder_cache_manager.get_cached_input_ids(server.requests["b"])
    server.catch_up()
    assert server.step() == {"b": 420}


def test_no_policy_splits_a_prompt_once_vllm_has_switched_chunking_off(log):
    def switch_off(config):
        config.scheduler_config.enable_chunked_prefill = False

    server = Server(SMALL, 384, **slots(2, 2, 32), adjust=switch_off)
    for name in "ab":
        server.submit(name, 300)
    assert server.run() == [{"a": 300}, {"b": 300}]
    assert "no policy runs" in log.text
