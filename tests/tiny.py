"""Tiny random checkpoints, and ways to run requests through them."""

import copy
import queue

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tokenloom.engine.output import join
from tokenloom.engine.request import Request

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
PYTHIA = "EleutherAI/pythia-70m-deduped"

END = 256  # after the byte tokens; the logits are wider still
WIDTH = 300


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", bos_token="<|end|>")


def tiny_config(family="llama", **options):
    """No size is a round number."""
    shape = {"vocab_size": WIDTH, "hidden_size": 72, "num_hidden_layers": 2, "num_attention_heads": 6}
    shape |= {"max_position_embeddings": 1024, "bos_token_id": END, "eos_token_id": END, "pad_token_id": None}
    if family not in ("gpt2", "gptj"):
        shape |= {"intermediate_size": 100}
    if family not in ("gpt2", "gptj", "gpt_neox"):
        shape |= {"num_key_value_heads": 2}
    return AutoConfig.for_model(family, **shape | copy.deepcopy(options))


def tiny_network(family="llama", **options):
    return random_network(tiny_config(family, **options))


def random_network(config, kind=AutoModelForCausalLM):
    """No norm or bias is left at a value that would hide its absence."""
    torch.manual_seed(0)
    # Only the eager attention caps Gemma 2's scores.
    eager = {"attn_implementation": "eager"} if config.model_type == "gemma2" else {}
    network = kind.from_config(config, **eager).eval()
    trained_buffers = [each for name, each in network.named_buffers() if name.endswith(("scalar", "_bias"))]
    with torch.no_grad():
        for parameter in [*network.parameters(), *trained_buffers]:
            parameter.add_(torch.randn_like(parameter) * 0.12)
    return network


def save(network, folder, **options):
    network.save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def generate(runtime, requests):
    """Run requests (as dicts of fields) together, and return their whole answers."""
    sequences = [runtime.intake.prepare(Request(**fields)) for fields in requests]
    parts = {sequence.id: [] for sequence in sequences}
    inbox = queue.SimpleQueue()
    with runtime.worker.admit(len(sequences)) as admission:
        admission.submit(sequences, inbox.put)
        while not all(outputs and outputs[-1].last for outputs in parts.values()):
            for output in inbox.get(timeout=120):
                parts[output.id].append(output)
    return [join(outputs) for outputs in parts.values()]
