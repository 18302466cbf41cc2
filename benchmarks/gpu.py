"""Speed on a GPU with random weights, beside transformers: python -m benchmarks.gpu [gptj] [llama]

It needs torch, Triton and transformers, an 80 GB card, and no network.
"""

import argparse
import gc
import os
import random
import statistics
import time
import traceback
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

os.environ["HF_HUB_OFFLINE"] = "1"  # or continuous batching may look for attention kernels on the Hub

import torch
import transformers
from tokenloom.models.weights import WeightReader
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, GPTJConfig, LlamaConfig

from tokenloom.config import EngineConfig
from tokenloom.engine.engine import Engine
from tokenloom.engine.scheduler import Policy
from tokenloom.engine.sequence import Sequence
from tokenloom.kernels.cuda.card import Card
from tokenloom.kernels.cuda.kernels import CudaKernels
from tokenloom.kernels.step import BLOCK
from tokenloom.models.decoder import Decoder
from tokenloom.models.families import describe

DTYPE = torch.bfloat16
ENDLESS = {"bos_token_id": None, "eos_token_id": None}
MODELS = {
    "gptj": GPTJConfig(
        vocab_size=50400, n_positions=2048, n_embd=4096, n_layer=28, n_head=16, rotary_dim=64, **ENDLESS
    ),
    "llama": LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        rope_parameters={"rope_type": "default", "rope_theta": 500_000.0},
        **ENDLESS,
    ),
}


@dataclass(frozen=True)
class Workload:
    users: int = 128
    prompt: int = 512
    answer: int = 128
    long_prompt: int = 2048
    repeats: int = 3
    side: int = 8192  # of the matrices that measure the card
    patience: float = 75  # seconds for all of continuous batching's cases, which keeps the whole run short


def seconds(device, run, repeats):
    """The median, after one run that is not counted."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        run()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def card_limits(device, side):
    """Bytes a second, the better of a sum and a copy, and FLOP a second in large products of bfloat16."""
    data = torch.randn(8 * side, side, device=device)
    copy = torch.empty_like(data)
    a, b = torch.randn(2, side, side, device=device, dtype=DTYPE)

    def each(run):
        return seconds(device, lambda: [run().shape for _ in range(20)], 5) / 20

    bandwidth = max(data.nbytes / each(data.sum), 2 * data.nbytes / each(lambda: copy.copy_(data)))
    return bandwidth, 2 * side**3 / each(lambda: a @ b.T)


def model_costs(config, work):
    """The bytes that a decoded token must read, and the FLOP that tokenloom spends on a long prompt."""
    shape = describe(config)
    queries, keys, layers = shape.heads * shape.head_size, shape.kv_heads * shape.head_size, len(shape.scales)
    qkv, head = shape.hidden * (queries + 2 * keys), shape.hidden * shape.width
    rest = shape.hidden * (queries + shape.inner * (len(shape.names.up) + 1))
    cached = 2 * keys * (work.prompt + work.answer // 2)
    # The last layer's other products, and the head, are computed for the last row only.
    products = work.long_prompt * (layers * qkv + (layers - 1) * rest) + rest + head
    attention = layers * queries * work.long_prompt**2  # two products, each over half of the square
    return DTYPE.itemsize * (layers * (qkv + rest + cached) + head), 2 * (products + attention)


def build_network(config, device):
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()


class Stored(dict):
    tensor = dict.__getitem__


@contextmanager
def tokenloom_server(config, card, work, deterministic=False):
    """The engine's step loop with a GPU's default limits. No drafts, as random weights loop and would flatter them."""
    shape = describe(config)
    settings = EngineConfig(kernels="triton", deterministic=deterministic, max_running=work.users)
    kernels = CudaKernels(card, DTYPE, settings, shape.context)
    weights = WeightReader(
        Stored(build_network(config, card.device).state_dict()), shape, kernels, shape.context
    ).read()
    blocks = max(work.users * ((work.prompt + work.answer) // BLOCK + 1), work.long_prompt // BLOCK + 1)
    policy = Policy(blocks=blocks, max_running=work.users, step_tokens=4096)
    engine, pieces = Engine(Decoder(shape, weights, kernels, shape.context), shape.width, policy), [b"a"] * shape.width

    def complete(prompts, length):
        for prompt in prompts:
            engine.add(Sequence(tokens=prompt, max_length=length, pieces=pieces))
        count = 0
        while not engine.idle:
            count += sum(len(output.token_ids) for output in engine.step())
        return count

    yield complete


@contextmanager
def generate_server(config, card, work):
    network = build_network(config, card.device)

    def complete(prompts, length):
        ids = torch.tensor(prompts, device=card.device)
        options = GenerationConfig(max_new_tokens=length, do_sample=False, pad_token_id=0)
        return network.generate(ids, options, attention_mask=torch.ones_like(ids)).numel() - ids.numel()

    yield complete


@contextmanager
def batching_server(config, card, work, **options):
    network = build_network(config, card.device)
    with network.continuous_batching_context_manager(
        generation_config=GenerationConfig(max_new_tokens=work.answer, do_sample=False, eos_token_id=-1),
        continuous_batching_config=ContinuousBatchingConfig(**options),
        timeout=5,
    ) as manager:
        print(f"Continuous batching attends with {network.config._attn_implementation}.")
        deadline = time.monotonic() + work.patience

        def complete(prompts, length):
            waiting, count = set(manager.add_requests(prompts, max_new_tokens=length)), 0
            while waiting:
                if time.monotonic() > deadline or not manager.is_running():
                    manager.stop(hard_stop=True)
                    raise TimeoutError(f"Continuous batching stopped, or needs more than {work.patience} s.")
                if (result := manager.get_result(timeout=1)) and result.is_finished():
                    waiting.remove(result.request_id)
                    count += len(result.generated_tokens)
            return count

        yield complete


SERVERS = {
    "tokenloom": tokenloom_server,
    "--deterministic": lambda *arguments: tokenloom_server(*arguments, deterministic=True),
    "generate": generate_server,
    "continuous batching": batching_server,
}


def measure(complete, config, device, work):
    """Tokens a second in each case. Every prompt is new, so no prefix is reused."""

    def run(users, prompt, answer):
        prompts = [random.choices(range(config.vocab_size), k=prompt) for _ in range(users)]
        if (count := complete(prompts, answer)) != users * answer:
            raise RuntimeError(f"Asked for {users * answer} tokens and got {count}.")

    run(work.users, min(16, work.prompt), 2)  # the next case is too long to run twice
    start = time.perf_counter()
    run(work.users, work.prompt, work.answer)
    yield "many users", work.users * work.answer / (time.perf_counter() - start)
    first = seconds(device, lambda: run(1, work.prompt, 1), work.repeats)
    whole = seconds(device, lambda: run(1, work.prompt, work.answer), 1)
    yield "one user", (work.answer - 1) / (whole - first)
    yield "long prompt", work.long_prompt / seconds(device, lambda: run(1, work.long_prompt, 1), work.repeats)


def compare(config, card, work, servers):
    """Each server's rates. One that fails keeps the cases that it finished."""
    rates = {name: defaultdict(lambda: float("nan")) for name in servers}
    for name, server in servers.items():
        try:
            with server(config, card, work) as complete:
                rates[name].update(measure(complete, config, card.device, work))
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc()}")
        complete = None
        gc.collect()
        card.memory()
    return rates


def report(rates, costs, limits, work):
    (token_bytes, prompt_flop), (bandwidth, flops) = costs, limits
    ours, fixed = rates["tokenloom"], rates["--deterministic"]
    batched = rates["continuous batching"]["many users"]
    verdicts = {
        "one user": f"{ours['one user'] * token_bytes / bandwidth:.0%} of the bandwidth limit | 75%",
        "many users": f"{ours['many users'] / batched:.2f}x continuous batching | 2x",
        "long prompt": f"{ours['long prompt'] / work.long_prompt * prompt_flop / flops:.0%} of the FLOP/s | 60%",
    }
    print(f"| tokens/s | {' | '.join(rates)} | reached | target | time that --deterministic adds |")
    print("|---" * (len(rates) + 4) + "|")
    for case, verdict in verdicts.items():
        cells = " | ".join(f"{each[case]:,.1f}" for each in rates.values())
        print(f"| {case} | {cells} | {verdict} | {ours[case] / fixed[case] - 1:+.0%} |", flush=True)


def main(models, card, work, servers=SERVERS):
    start = time.monotonic()
    limits = card_limits(card.device, work.side)
    print(f"Measured: {limits[0] / 1e9:,.0f} GB/s and {limits[1] / 1e12:,.0f} TFLOP/s. {work}")
    for name, config in models.items():
        print(f"\n{name}", flush=True)
        report(compare(config, card, work, servers), model_costs(config, work), limits, work)
    print(f"\nTook {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)} (default: both)")
    names = parser.parse_args().models or list(MODELS)
    if unknown := set(names) - set(MODELS):
        parser.error(f"{min(unknown)} is not one of {', '.join(MODELS)}.")
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    main({name: MODELS[name] for name in names}, Card(torch.device("cuda"), 1), Workload())
