"""Several models in one process."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import psutil
import pytest

from tests.embeddings.tiny import save_embedder
from tests.server.serving import serving
from tests.server.watching import braked, metrics, post, read, until
from tests.tiny import generate, save, tiny_network
from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.runtime.registry import Registry, load_runtime

SAMPLED = {"max_length": 40, "eos": [], "do_sample": True, "logprobs": True}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """About 100 MB."""
    return save(tiny_network(intermediate_size=2**16, num_hidden_layers=2), tmp_path_factory.mktemp("wide"))


def loader(model, **settings):
    return partial(load_runtime, EngineConfig(model=str(model), device="cpu", cache_tokens=4096, **settings))


def test_borrowers_share_one_load_even_if_the_first_leaves_and_a_lent_model_is_not_unloaded():
    registry, go, runtime = Registry(), threading.Event(), mock.Mock()
    load = mock.Mock(side_effect=lambda: go.wait(30) and runtime)
    registry.offer("a", load)

    async def borrow():
        async with registry.acquire("a") as lent:
            assert not registry.unload("a")
            return lent

    async def main():
        first, *others = [asyncio.create_task(borrow()) for _ in range(3)]
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])
        go.set()
        return await asyncio.gather(*others)

    assert asyncio.run(main()) == [runtime] * 2 and load.call_count == 1
    assert registry.unload("a") and runtime.unload.call_count == 1 and not registry.loaded
    assert asyncio.run(borrow()) is runtime and load.call_count == 2


def test_a_load_that_fails_fails_its_own_borrowers_and_is_tried_again():
    registry = Registry()
    registry.offer("a", mock.Mock(side_effect=[StartupError("The disk is away."), "first"]))
    registry.offer("b", lambda: "second")
    with pytest.raises(StartupError, match="away"):
        registry.load("a")
    assert [registry.load(name) for name in "ba"] == ["second", "first"]


def test_two_models_on_one_pool_of_threads_give_the_bits_that_each_gives_alone(tiny_llama, tmp_path, load):
    other = save(tiny_network("qwen3", intermediate_size=256), tmp_path)
    settings = [(tiny_llama, {}), (other, {"quantize": "int8"})]
    requests = [SAMPLED | {"prompt": "Once upon a time " * seed, "seed": seed} for seed in range(1, 9)]

    def bits(runtime):
        return [(each.token_ids, [s.logprob for s in each.scores]) for each in generate(runtime, requests)]

    alone = [bits(load(model, threads=1, **more)) for model, more in settings]
    runtimes = [load(model, threads=2, **more) for model, more in settings]
    assert runtimes[0].model.kernels._pool is runtimes[1].model.kernels._pool
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(bits, runtimes)) == alone


def test_unloading_a_model_gives_its_memory_back_with_no_collection_and_the_other_goes_on(tiny_llama, wide):
    registry, request = Registry(), [{"prompt": "a", "max_length": 3, "eos": []}]
    registry.offer("small", loader(tiny_llama))
    registry.offer("wide", loader(wide))
    expected = generate(registry.load("small"), request)[0].token_ids
    gc.disable()
    try:
        generate(registry.load("wide"), request)
        before = psutil.Process().memory_info().rss
        assert registry.unload("wide")
        assert before - psutil.Process().memory_info().rss > 90e6
    finally:
        gc.enable()
    assert generate(registry.load("small"), request)[0].token_ids == expected
    registry.close()


def test_a_server_loads_a_second_model_at_its_first_request_and_holds_each_until_its_answer_ends(tiny_llama, tmp_path):
    with serving(tiny_llama) as server:
        registry = server.service.registry
        server.service.offer("embedder", loader(save_embedder(tmp_path, "bert")))
        with braked(server):
            waiting = post(server, {"prompt": "a", "max_length": 3})
            until(lambda: server.service.jobs)
            many = {"model": "embedder", "input": ["a"] * 600}  # so many that a thread writes the answer
            answer = server.client.post("/v1/embeddings", json=many).json()
            assert (answer["model"], len(answer["data"])) == ("embedder", 600)
            assert metrics(server)["num_requests_running"] == 1 and not registry.unload(tiny_llama)
        assert read(waiting)[0] == 200
        until(lambda: registry.unload("embedder"))
        assert server.client.get("/health").status_code == 200
        assert server.client.post("/v1/embeddings", json=many | {"model": "unknown"}).is_error
        assert list(registry.loaded) == [tiny_llama]
