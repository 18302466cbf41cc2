"""The padding and bucketing that graphs rely on, and the calls that capture them. None of this needs a GPU."""

import random
import threading
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch

from tests.gpu.cards import StandIn
from tokenloom.kernels.cuda import card
from tokenloom.kernels.cuda.batch import DECODE_SPAN, MOST_LANES, PREFILL_SPAN, SPLIT, Capacity, upload
from tokenloom.kernels.cuda.card import Card, Memory
from tokenloom.kernels.cuda.graphs import TABLE_WORDS, Graphs, capacities
from tokenloom.kernels.cuda.tuned import Tuned
from tokenloom.kernels.reference import RaggedBatch
from tokenloom.kernels.step import BLOCK, Chunk, Step

CPU = torch.device("cpu")
CARD = StandIn(CPU, 1)


def random_step(rng, counts, longest=90):
    chunks = []
    for count in counts:
        stop = rng.randrange(longest) + count
        tokens, blocks = rng.choices(range(999), k=stop), rng.sample(range(9999), stop // BLOCK + 1)
        chunks.append(Chunk(0, tokens, stop - count, stop, blocks, outputs=rng.randint(0, min(2, count))))
    return Step(chunks)


def echo(batch):
    """For each output row: its token, its position, its slot, and the first block that it reads."""
    columns = [batch.tokens, batch.positions, batch.slots, batch.blocks.as_strided((TABLE_WORDS,), (1,))[batch.tables]]
    return torch.stack(columns, 1)[batch.outputs]


def echoing(rows, sequences):
    return Graphs(echo, 4, Tuned(CARD, torch.float32, False), capacities(rows, sequences, 2**20))


def decoding(rows):
    return Step([Chunk(0, [0], 0, 1, [0])] * rows)


def test_a_replay_sees_each_new_step_through_the_buffers_that_were_captured():
    rng, graphs = random.Random(0), echoing(2000, 32)
    for _ in range(200):
        step = random_step(rng, rng.choices([1, 1, 1, 2, 5, 130], k=rng.choice([1, 2, 3, 9, 15])))
        plain = RaggedBatch(step, CPU)
        first = torch.tensor([chunk.blocks[0] for chunk in step.chunks for _ in range(chunk.start, chunk.stop)])
        expected = torch.stack([plain.tokens, plain.positions, plain.slots(0), first], 1)[plain.outputs]
        assert graphs.replay(step, graphs.capacity(step)).equal(expected.float())


def test_decoded_tokens_with_any_chunk_of_a_prompt_replay_a_graph_with_little_padding():
    graphs = echoing(4096, 256)
    for users in (0, 1, 31, 255):
        for prompt in (1, 2, 33, 100, 513, 1000, 2049, 4096 - users):
            step = Step([*decoding(users).chunks, Chunk(0, [0] * prompt, 0, prompt, range(256))])
            rows = users + prompt
            assert rows <= graphs.capacity(step).rows < (1.25 if rows > 128 else 2) * rows


def test_a_crowd_with_drafts_replays_a_graph_and_a_crowd_without_computes_no_more_logits():
    graphs = echoing(4096, 256)
    for users, rows in ((60, 17), (128, 3), (256, 4)):
        step = Step([Chunk(0, [0] * rows, 0, rows, [0, 1], outputs=rows)] * users)
        assert users * rows <= graphs.capacity(step).outputs < 1.25 * users * rows
        assert graphs.replay(step, graphs.capacity(step))[:, 1].tolist() == [*range(rows)] * users
    assert graphs.capacity(Step([Chunk(0, [0] * 4, 0, 4, [0])] * 256)).outputs == 256


def test_only_a_step_with_very_many_logits_or_huge_tables_leaves_the_graphs():
    graphs = echoing(4096, 512)
    assert graphs.capacity(Step([Chunk(0, [0] * 2049, 0, 2049, range(129), outputs=2049)])) is None
    full = Step([Chunk(0, [7] * 8, 0, 8, range(TABLE_WORDS // 512))] * 512)
    assert graphs.replay(full, graphs.capacity(full))[-1].tolist() == [7, 7, 7, 0]
    assert graphs.capacity(Step([Chunk(0, [0], 0, 1, range(TABLE_WORDS + 1))])) is None


def test_padding_rows_have_no_slot_and_see_nothing_whatever_the_buffer_held():
    batch = upload(decoding(5), CARD, Capacity(8, 8, 8, 2048), torch.full((999,), 77, dtype=torch.int32))
    for column in (batch.slots, batch.window_slots, batch.adapters, batch.saves, batch.decode_rows):
        assert column[5:].tolist() == [-1] * 3
    for column in (batch.ends, batch.tokens, batch.positions, batch.tables, batch.outputs):
        assert column[5:].tolist() == [0] * 3
    assert batch.bounds.diff().tolist() == [1] * 5 + [0] * 3


def test_spans_cover_each_row_once_in_each_of_its_lanes_and_never_join_two_chunks():
    rng = random.Random(0)
    for _ in range(100):
        counts = rng.choices([1, 2, 4, 5, 16, 32, 33, 130], k=rng.randint(1, 6))
        step, owner = random_step(rng, counts, rng.choice([90, 9000, 40000])), np.repeat(range(len(counts)), counts)
        capacity = Capacity.of(step)._replace(sequences=rng.choice([len(counts), sum(counts)]))
        batch, lanes = upload(step, CARD, capacity), [[] for _ in owner]
        needed = [list(range(min(MOST_LANES, -(-end // SPLIT)))) for end in batch.ends.tolist()]
        for first, count, place, lane in batch.decode_spans[1:].view(-1, 4)[: batch.decode_spans[0]].tolist():
            assert (count <= DECODE_SPAN, owner[first]) == (True, owner[first + count - 1])
            assert batch.decode_rows[place : place + count].tolist() == list(range(first, first + count))
            for row in range(first, first + count):
                lanes[row] += [lane] * (lane in needed[row])
        for first, count in batch.prefill_spans[1:].view(-1, 2)[: batch.prefill_spans[0]].tolist():
            assert (capacity.prefills, count <= PREFILL_SPAN, owner[first]) == (True, True, owner[first + count - 1])
            for row in range(first, first + count):
                lanes[row] += needed[row]
        assert lanes == needed


def test_uploaded_arrays_arrive_whole_and_aligned():
    arrays = [np.arange(3, dtype=np.int32), np.array([[0.1], [0.2]]), np.ones(1, np.float32)]
    for sent, array in zip(CARD.upload(arrays), arrays, strict=True):
        assert sent.numpy().tobytes() == array.tobytes()
        assert sent.data_ptr() % 16 == 0


@pytest.fixture
def cuda(monkeypatch):
    """The parts of torch.cuda that Card calls, as mocks that enforce the real signatures."""
    calls = mock.MagicMock()
    names = ["synchronize", "empty_cache", "mem_get_info", "memory_reserved", "max_memory_reserved"]
    for name in [*names, "reset_peak_memory_stats", "graph_pool_handle", "graph", "stream"]:
        calls.attach_mock(mock.create_autospec(getattr(torch.cuda, name)), name)
        monkeypatch.setattr(torch.cuda, name, getattr(calls, name))
    calls.Event.return_value = mock.Mock(torch.cuda.Event)
    monkeypatch.setattr(torch.cuda, "Event", calls.Event)
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock)
    monkeypatch.setattr(card, "_capture_stream", cache(card._capture_stream.__wrapped__))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda spec=torch.cuda.CUDAGraph: mock.Mock(spec))
    return calls


def test_each_pass_is_warmed_up_and_then_captured_into_one_pool(cuda):
    seen = []
    replays = Card(CPU, 1).capture([lambda: seen.append(cuda.graph.call_count)] * 2)
    assert seen == [0, 1, 1, 2]
    first, second = cuda.graph.call_args_list
    assert first.kwargs == second.kwargs
    assert first.kwargs["pool"] is cuda.graph_pool_handle.return_value
    assert replays == [first.args[0].replay, second.args[0].replay]


def test_models_that_come_and_go_capture_on_one_stream_with_a_pool_each(cuda):
    cuda.graph_pool_handle.side_effect = object
    for _ in range(2):
        Card(CPU, 1).capture([lambda: None])
    first, second = (call.kwargs for call in cuda.graph.call_args_list)
    assert (first["stream"] is second["stream"], first["pool"] is second["pool"]) == (True, False)


def test_another_thread_waits_for_a_capture_before_it_waits_for_the_card(cuda):
    cuda.mem_get_info.return_value = (5, 80)
    other, emptied = threading.Thread(target=Card(CPU, 1).memory), []

    def run():
        if not emptied:
            other.start()
        other.join(0.05)
        emptied.append(cuda.empty_cache.call_count)

    Card(CPU, 1).capture([run])
    other.join()
    assert (emptied, cuda.empty_cache.call_count) == ([0, 0], 1)


def test_the_peak_is_read_before_it_is_reset_and_free_memory_after_the_cache_is_emptied(cuda):
    cuda.mem_get_info.return_value = (5, 80)
    cuda.memory_reserved.return_value, cuda.max_memory_reserved.return_value = 60, 70
    assert Card(CPU, 1).memory() == Memory(free=5, total=80, held=60, peak=70)
    order = [name for name, *_ in cuda.mock_calls].index
    assert order("max_memory_reserved") < order("reset_peak_memory_stats")
    assert order("empty_cache") < min(order("mem_get_info"), order("memory_reserved"))


def test_a_download_waits_for_its_own_event_and_only_when_it_is_collected(cuda):
    collect, event = Card(CPU, 1).download(torch.arange(3, dtype=torch.int32)), cuda.Event.return_value
    assert (event.record.call_count, event.synchronize.call_count) == (1, 0)
    assert collect().tolist() == [0, 1, 2]
    assert (event.synchronize.call_count, cuda.synchronize.call_count) == (1, 0)


def test_sums_are_left_unsplit_only_within_the_block(monkeypatch):
    matmul, libraries = torch.backends.cuda.matmul, ["default"]

    def prefer(backend=None):  # torch's own refuses cuBLASLt in a build without CUDA
        libraries.extend([backend] if backend else [])
        return libraries[-1]

    def settings():
        return [getattr(matmul, f"allow_{kind}_reduced_precision_reduction_split_k") for kind in ("bf16", "fp16")]

    if not torch.version.cuda:
        monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", prefer)
    before = torch.backends.cuda.preferred_blas_library()
    with Card(CPU, 1).unsplit_sums():
        assert "cublaslt" in str(torch.backends.cuda.preferred_blas_library()).lower()
        assert settings() == [False, False]
    assert (torch.backends.cuda.preferred_blas_library(), settings()) == (before, [True, True])
