"""Tiny checkpoints with a head for multi-token prediction, which transformers does not save by itself."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from tests.families import FULL, LINEAR, TINY
from tests.tiny import save, tiny_network

CASES = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "glm4_moe", "glm4_moe_lite", "deepseek_v3"]
_QWEN = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "post_norm": "norm"}


@torch.no_grad()
def take_last_layer(network):
    """Make transformers' own head of the network's last layer, which the network then no longer runs."""
    body = network.model
    head = MtpLayer(network.config, lambda *_: torch.nn.Identity(), type(body.norm), 0)
    head.eh_proj.weight.zero_()
    for parameter in head.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.12).copy_(parameter.bfloat16())
    head.mtp_block, body.layers = body.layers[-1], body.layers[:-1]
    return head.eval()


def store_head(folder, head, layers, qwen):
    """Give the last layer of a saved network, and the head's other weights, the names that their makers do."""
    path, last = Path(folder, "model.safetensors"), f"layers.{layers}."
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name in [name for name in weights if last in name] if qwen else ():
        weights["mtp.layers.0." + name.partition(last)[2]] = weights.pop(name)
    dtype = next(tensor.dtype for name, tensor in weights.items() if "embed_tokens" in name)
    for own, renamed in _QWEN.items():
        name = f"mtp.{renamed}" if qwen else f"model.{last}{own.replace('post_norm', 'shared_head.norm')}"
        weights[f"{name}.weight"] = getattr(head, own).weight.detach().to(dtype)
    if not qwen:
        weights[f"model.{last}embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
        weights[f"model.{last}shared_head.head.weight"] = weights["lm_head.weight"].clone()
    save_file(weights, path, {"format": "pt"})


def with_one_more_layer(config):
    more = {"layer_types": FULL, "mlp_layer_types": "sparse"}
    if "layer_types" not in config and (period := config.get("full_attention_interval")):
        kinds = [LINEAR if (n + 1) % period else FULL for n in range(config["num_hidden_layers"])]
        config = config | {"layer_types": kinds}
    lists = {key: [*config[key], kind] for key, kind in more.items() if config.get(key)}
    return config | lists | {"num_hidden_layers": config["num_hidden_layers"] + 1}


def save_with_head(case, folder, *, weight_of_token=0, **more):
    """The network and its head. The more `weight_of_token`, the more both go by the last token, and so agree."""
    family, options = TINY[case]
    return save_family_with_head(family, options | more, folder, weight_of_token)


@torch.no_grad()
def save_family_with_head(family, options, folder, weight_of_token=0):
    options = {"num_hidden_layers": 2} | options
    network = tiny_network(family, **with_one_more_layer(options))
    if weight_of_token:
        table = network.model.embed_tokens.weight
        table.mul_(weight_of_token / table.std())
    save(network, folder)
    head = take_last_layer(network)
    if weight_of_token:
        head.eh_proj.weight.add_(weight_of_token * torch.eye(*head.eh_proj.weight.shape))
        head.post_norm = copy.deepcopy(network.model.norm)
    layers, path = options["num_hidden_layers"], Path(folder, "config.json")
    store_head(folder, head, layers, "qwen" in family)
    config = json.loads(path.read_text()) | {"num_hidden_layers": layers, "num_nextn_predict_layers": 1}
    path.write_text(json.dumps(config | {key: config[key][:layers] for key in config if key.endswith("layer_types")}))
    return network, head


@torch.inference_mode()
def expected_drafts(network, head, tokens, count):
    """The logits of each of so many greedy drafts after the tokens."""
    body, tokens, found = network.model, list(tokens), []
    hidden = body(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
    hidden = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], 1)
    for _ in range(count):
        embedded, positions = body.embed_tokens(torch.tensor([tokens])), torch.arange(len(tokens))[None]
        axes = positions.expand(3, 1, -1) if "qwen3_5" in network.config.model_type else positions
        mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        last = head(embedded, hidden, body.rotary_emb(embedded, axes), mask, positions, None)[:, -1:]
        found.append(network.lm_head(last)[0, 0])
        hidden = torch.cat([hidden, last], 1)
        tokens.append(int(found[-1].argmax()))
    return torch.stack(found)
