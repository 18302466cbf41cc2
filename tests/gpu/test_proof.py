"""A start proves that answers repeat, and steps down to slower kernels on a card where they would not."""

import logging

import pytest
import torch

from tests.gpu.cards import DEVICE, ON_GPU, StandIn, make_card, noise
from tests.gpu.serving import PROMPT, ask, assert_right, plain, small
from tests.gpu.test_operations import BF16, F16, F32, compare, linear, ours, tuned
from tests.tiny import generate
from tokenloom.errors import StartupError
from tokenloom.kernels import packed
from tokenloom.kernels.cuda import attention, check, graphs, products, rows
from tokenloom.kernels.cuda.batch import MOST_LANES, SPLIT
from tokenloom.kernels.cuda.proof import Proof, UnrepeatableError
from tokenloom.kernels.cuda.tuned import Tuned, Way
from tokenloom.kernels.step import BLOCK

NUDGE = 1 + 2**-9  # a few of float16's last bits


@pytest.mark.parametrize("kind", ["plain", "quantize int4"])
@pytest.mark.parametrize("hopper", [False, True])
def test_a_sum_in_pieces_has_the_same_bits_whether_they_are_spread_or_not(kind, hopper, monkeypatch):
    monkeypatch.setattr(products, "LEAST_PIECE", 128)
    monkeypatch.setattr(type(make_card()), "is_hopper", lambda card: hopper)
    part = linear(kind, 9, 352, biased=True)
    matrix, x = packed.pack([part], DEVICE, F16), noise(130, 352, dtype=F16)
    assert products.pieces_of(matrix.weights[0]) == (2, 256)
    compare("project", F16, ours(x), matrix)

    def unrounded(count, **options):
        out, (weight,) = noise(count, 9), matrix.weights
        tile = products.choose_tile(weight, F16, count, hopper)
        products.multiply(x[-count:], weight, matrix.bias, out, tile, **options)
        return out

    whole = unrounded(130)
    assert [unrounded(count).equal(whole[-count:]) for count in (1, 17)] == [True, True]
    assert not unrounded(130, repeatable=False).equal(whole), "the order of this sum shows in no bit"


@pytest.mark.parametrize("shape", [(4096, 4096), (6144, 4096), (4096, 14336), (28672, 4096), (128, 1536, 2048)])
def test_one_row_gives_a_large_card_two_programs_for_each_multiprocessor(shape):
    weight = torch.empty(shape, device="meta")
    tile, (pieces, _) = products.choose_tile(weight, BF16, 1), products.pieces_of(weight)
    assert tile.spread and pieces * weight.numel() // shape[-1] // tile.outputs >= 256


class Library(StandIn):
    """Its cuBLASLt sums in the order that `orders` gives for each number of rows: ours, halves, or none at all."""

    def __init__(self, orders):
        super().__init__(DEVICE, 1)
        self.orders, self.calls = orders, []

    def linear(self, x, weight, bias, *, split):
        self.calls.append(len(x))
        if not self.orders[len(x)]:
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        total = 0
        for columns in {"ours": [slice(None)], "halves": [slice(48), slice(48, None)]}[self.orders[len(x)]]:
            out, part = x.new_empty((len(x), len(weight)), dtype=F32), weight[:, columns].contiguous()
            products.multiply(x[:, columns], part, None, out, products.choose_tile(part, BF16, 1))
            total = total + out
        return total.to(x.dtype)


@pytest.mark.parametrize(
    ("orders", "calls"),
    [
        ({2: "ours", 4: "halves", 8: None}, [2]),
        ({2: "halves", 4: "halves", 8: "ours"}, [8]),
        ({2: "halves", 4: "halves", 8: None}, []),
        ({2: "halves", 4: "halves", 8: "halves"}, [2, 2, 4, 8, 8, 4]),
    ],
)
def test_cublas_serves_where_it_equals_our_kernel_or_everywhere_if_it_equals_itself(orders, calls):
    ops, matrix = Tuned(Library(orders), BF16, True), packed.pack([linear("plain", 16, 256)], DEVICE, BF16)
    ops.try_cublas(matrix, [2, 4, 8])
    ops.card.calls.clear()
    x = noise(11, 256)
    *parts, whole = (ops.project(ours(x[:count]), matrix).values for count in (1, 2, 4, 8, 11))
    assert ops.card.calls == calls
    assert all(part.equal(whole[: len(part)]) for part in parts)
    torch.testing.assert_close(whole, tuned(BF16).project(ours(x), matrix).values, atol=0.02, rtol=0.02)


def scripted(fault=lambda chunk, capacity: False):
    """A forward pass whose logits name a row's token, position and state, but for a last bit where `fault` says."""

    def run(step, capacity=None):
        assert capacity is None or capacity.holds(step)
        slots, logits = {}, []
        for chunk in step.chunks:
            assert max(chunk.blocks) < 40 and chunk.stop <= len(chunk.blocks) * BLOCK
            for position in range(chunk.start, chunk.stop):
                slot = chunk.blocks[position // BLOCK], position % BLOCK
                assert slots.setdefault(slot, position) == position, "two rows race to write one slot"
            for position in range(chunk.stop - chunk.outputs, chunk.stop):
                logits.append([chunk.tokens[position], position, 1 + 2**-23 * fault(chunk, capacity)])
        return torch.tensor(logits)

    return run


def prove(run, context=2**18):
    proof = Proof(run, check.Probe(list(range(check.LENGTH)), 0), context, 40 * BLOCK)
    for each in graphs.capacities(4096, 256, context):
        proof.check(lambda step, each=each: run(step, each), each, f"in {each.rows} rows")
    return proof


@pytest.mark.parametrize(("context", "positions"), [(2**18, MOST_LANES * SPLIT + 24), (8192, 8184), (520, 520)])
def test_the_proof_reaches_a_second_round_of_the_lanes_or_the_end_of_the_context(context, positions):
    assert prove(scripted(), context).positions == positions


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        (lambda chunk, _: chunk.stop > 8192 and chunk.stop - chunk.start == 1, "a decoded token up to position 32,753"),
        (lambda chunk, _: chunk.stop > 32768 and chunk.outputs == 1, "a prompt's chunk up to position 32,792"),
        (lambda chunk, capacity: bool(capacity) and chunk.outputs > 1, "a draft"),
        (lambda chunk, _: chunk.start == 515, "a prompt that is cut"),
        (lambda chunk, capacity: bool(capacity) and chunk.start == 0, "a whole prompt"),
    ],
    ids=["far token", "far chunk", "draft", "cut", "whole"],
)
def test_the_proof_finds_one_bit_in_each_kind_of_piece(fault, found):
    with pytest.raises(UnrepeatableError, match=found):
        prove(scripted(fault))


def test_the_proof_fills_every_graph():
    run, used = scripted(), {}
    prove(lambda step, capacity=None: used.update({capacity: len(step.tokens)}) or run(step, capacity))
    assert all(used[each] > 0.95 * each.rows for each in graphs.capacities(4096, 256, 2**18))


def test_real_kernels_pass_far_into_a_hybrid_s_context(load, monkeypatch):
    monkeypatch.setattr(check, "LENGTH", 17)
    network = small("qwen3_5", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    network.config.max_position_embeddings = 600
    findings = load(network, context_length=600, cache_tokens=600, dtype="bfloat16").model.kernels.findings
    assert (findings.way, findings.failures, findings.positions) == ("all kernels", [], 592)


def tiles_round_differently(monkeypatch):
    multiply = products.multiply

    def by_tile(x, weight, bias, out, tile, *groups, **options):
        multiply(x, weight, bias, out, tile, *groups, **options)
        out *= NUDGE if tile.rows == 16 else 1

    monkeypatch.setattr(products, "multiply", by_tile)
    return {"quantize": "int8"}


def prompts_round_differently(monkeypatch):
    mix = attention.mix

    def by_tile(batch, *arguments):
        return mix(batch, *arguments) * (NUDGE if batch.capacity.prefills and not arguments[-1] else 1)

    monkeypatch.setattr(attention, "mix", by_tile)
    return {}


def cublas_changes_in_a_capture(monkeypatch):
    kind, capturing = type(make_card()), []
    multiply, capture = kind.linear, kind.capture

    def noted(card, passes):
        capturing.append(True)
        return [capture(card, passes), capturing.clear()][0]

    monkeypatch.setattr(kind, "capture", noted)
    monkeypatch.setattr(kind, "linear", lambda *given, **named: multiply(*given, **named) * NUDGE ** len(capturing))
    return {}


@pytest.mark.parametrize(
    ("card", "way", "captures"),
    [
        (prompts_round_differently, Way(one_attention_tile=True), 2),
        (cublas_changes_in_a_capture, Way(no_cublas=True), 2),
        (tiles_round_differently, Way(no_cublas=True, one_product_tile=True), 1),
    ],
)
def test_where_the_proof_fails_slower_kernels_keep_the_promise(load, monkeypatch, caplog, card, way, captures):
    settings, made, make = card(monkeypatch), [], graphs.Graphs
    monkeypatch.setattr(check, "LENGTH", 8)
    monkeypatch.setattr(graphs, "Graphs", lambda *arguments: made.append(1) or make(*arguments))
    runtime = load(plain(), dtype="float16", prefix_cache=False, **settings)
    assert (runtime.info()["kernels"], runtime.info()["repeatable"]) == ("triton", True)
    assert (runtime.model.kernels.findings.way, len(made)) == (str(way), captures)
    assert f"answers repeat only with {way}" in caplog.text and str(way) in runtime.model.kernels.arithmetic
    request = ask(PROMPT[:3], max_length=1)
    assert generate(runtime, [request])[0].scores == generate(runtime, [ask(max_length=1), request])[1].scores


@pytest.fixture
def never_repeats(monkeypatch):
    combine = rows.combine
    monkeypatch.setattr(rows, "combine", lambda x, *given, **named: combine(x, *given, **named) * (1 + 1e-6 * len(x)))


def test_where_no_way_repeats_only_no_deterministic_keeps_our_kernels(load, never_repeats, caplog):
    network = plain()
    with pytest.raises(StartupError, match=r"other bits for a prompt that is cut .* --deterministic needs them"):
        load(network, deterministic=True)
    kinds = [load(network, deterministic=asked).info() for asked in (None, False)]
    assert [(each["kernels"], each["repeatable"]) for each in kinds] == [("reference", False), ("triton", False)]
    assert "--no-deterministic" in caplog.text


def test_without_the_promise_answers_are_right_and_have_another_arithmetic(load):
    network = plain()
    fast, repeatable = (load(network, deterministic=asked) for asked in (False, None))
    assert_right(network, PROMPT[:9], generate(fast, [ask(PROMPT[:9])])[0])
    assert fast.model.kernels.arithmetic != repeatable.model.kernels.arithmetic


def test_a_start_that_measures_memory_checks_once_and_captures_the_small_graphs_once(load, monkeypatch, caplog):
    checks, captured, make, sampler = [], [], graphs.Graphs, check.check_sampler
    monkeypatch.setattr(check, "check_sampler", lambda *arguments: checks.append(sampler(*arguments)))
    monkeypatch.setattr(graphs, "Graphs", lambda *arguments: captured.append(arguments[-1]) or make(*arguments))
    with caplog.at_level(logging.INFO):
        load(plain(), cache_tokens=None, step_tokens=1024 if ON_GPU else 16, context_length=None)
    rehearsed, kept = captured
    assert len(checks) == 1 and kept[-1] in rehearsed and len(rehearsed) <= 2 and kept[0] not in rehearsed
    assert caplog.text.count("Answers repeat with") == 1
