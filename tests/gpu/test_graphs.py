"""The padding and bucketing that graphs rely on, and the calls that capture them. None of this needs a GPU."""

import random
from unittest import mock

import numpy as np
import pytest
import torch

from tests.gpu.cards import StandIn
from tokenloom.kernels.cuda.batch import padded, ragged
from tokenloom.kernels.cuda.card import Card, Memory
from tokenloom.kernels.cuda.graphs import EXTRA_ROWS, TABLE_WORDS, Graphs
from tokenloom.kernels.reference import RaggedBatch
from tokenloom.kernels.step import BLOCK, Chunk, Step

CPU = torch.device("cpu")
CARD = StandIn(CPU, 1)


def random_step(rng, counts):
    chunks = []
    for count in counts:
        stop = rng.randrange(90) + count
        tokens, blocks = rng.choices(range(999), k=stop), rng.sample(range(999), stop // BLOCK + 1)
        chunks.append(Chunk(0, tokens, stop - count, stop, blocks, outputs=rng.randint(0, count)))
    return Step(chunks)


def echo(batch):
    """For each output row: its token, its position, its slot, and the first block that it reads."""
    columns = [batch.tokens, batch.positions, batch.slots, batch.blocks.as_strided((TABLE_WORDS,), (1,))[batch.tables]]
    return torch.stack(columns, 1)[batch.outputs]


def decoding(rows):
    return Step([Chunk(0, [0], 0, 1, [0])] * rows)


def test_a_replay_sees_each_new_step_through_the_buffers_that_were_captured():
    rng, graphs = random.Random(0), Graphs(echo, CARD, 1, 100, 2048)
    for _ in range(200):
        step = random_step(rng, rng.choices([1, 1, 1, 2, 5], k=rng.choice([1, 2, 3, 9, 15])))
        plain = RaggedBatch(step, CPU)
        first = torch.tensor([chunk.blocks[0] for chunk in step.chunks for _ in range(chunk.start, chunk.stop)])
        expected = torch.stack([plain.tokens, plain.positions, plain.write, first], 1)[plain.outputs]
        assert graphs.replay(step, graphs.bucket(step)).equal(expected.float())


def test_a_step_gets_the_smallest_bucket_that_holds_it():
    graphs = Graphs(echo, CARD, 1, 100, 2048)
    for rows in range(1, 129):
        assert graphs.bucket(decoding(rows)) == min(size for size in graphs.sizes if size >= rows) < 2 * rows
    assert graphs.bucket(decoding(129)) is None


def test_drafts_replay_a_graph_and_long_chunks_or_huge_tables_do_not():
    graphs, rng = Graphs(echo, CARD, 1, 4096, 2048), random.Random(0)
    assert graphs.bucket(random_step(rng, [1, 9, 21])) == 32
    assert graphs.bucket(random_step(rng, [1, EXTRA_ROWS + 2])) is None
    full = Step([Chunk(0, [7], 0, 1, range(TABLE_WORDS // 512))] * 512)
    assert graphs.replay(full, graphs.bucket(full))[-1].tolist() == [7, 0, 0, 0]
    assert graphs.bucket(Step([Chunk(0, [0], 0, 1, range(TABLE_WORDS + 1))])) is None


def test_padding_rows_have_no_slot_and_see_nothing_whatever_the_buffer_held():
    batch = padded(decoding(5), CARD, 1, 8, 2048, torch.full((999,), 77, dtype=torch.int32))
    assert batch.slots[5:].tolist() == [-1] * 3
    for column in (batch.ends, batch.tokens, batch.positions, batch.tables, batch.outputs):
        assert column[5:].tolist() == [0] * 3


@pytest.mark.parametrize("heights", [(1, 64), (16, 16)])
def test_tiles_cover_each_row_once_and_never_join_two_chunks(heights):
    rng = random.Random(0)
    for _ in range(100):
        counts = rng.choices([1, 2, 4, 5, 16, 17, 64, 130], k=rng.randint(1, 6))
        owner, covered = np.repeat(range(len(counts)), counts), []
        for tiles in ragged(random_step(rng, counts), CARD, heights).tiles:
            for rows in np.split(tiles.rows.numpy(), tiles.bounds[1:-1].tolist()):
                assert 0 < len(rows) == rows[-1] - rows[0] + 1 <= tiles.height
                assert len(set(owner[rows])) == 1
                covered += list(rows)
        assert sorted(covered) == list(range(sum(counts)))


def test_uploaded_arrays_arrive_whole_and_aligned():
    arrays = [np.arange(3, dtype=np.int32), np.zeros(0, np.int32), np.array([[0.1], [0.2]]), np.ones(1, np.float32)]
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
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock)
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


def test_the_peak_is_read_before_it_is_reset_and_free_memory_after_the_cache_is_emptied(cuda):
    cuda.mem_get_info.return_value = (5, 80)
    cuda.memory_reserved.return_value, cuda.max_memory_reserved.return_value = 60, 70
    assert Card(CPU, 1).memory() == Memory(free=5, total=80, held=60, peak=70)
    order = [name for name, *_ in cuda.mock_calls].index
    assert order("max_memory_reserved") < order("reset_peak_memory_stats")
    assert order("empty_cache") < min(order("mem_get_info"), order("memory_reserved"))
