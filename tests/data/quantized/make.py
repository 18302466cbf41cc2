"""Quantize a tiny random model with AutoAWQ's and AutoGPTQ's own code, and record the logits of their reading of it.

Neither package imports beside today's transformers, so unzip both wheels into a folder, and only the modules that
quantize and pack are loaded.

usage, from the repository's root: python -m tests.data.quantized.make FOLDER
"""

import copy
import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import save_file

from tests.checkpoints.files import GROUPED
from tests.models.steps import expected_logits, random_tokens
from tests.tiny import tiny_network

HERE = Path(__file__).parent
CASES = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False},
    "gptq-reordered": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True},
    "gptq-8-reordered": {"quant_method": "gptq", "bits": 8, "group_size": 32, "sym": False, "desc_act": True},
    "gptq-by-row": {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": False, "desc_act": True},
}


def awq(linear, settings):
    """The packed tensors, and a module that computes with them in float32."""
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    group = settings["group_size"]
    quantizer = SimpleNamespace(group_size=group, zero_point=True, w_bit=4)
    linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(quantizer, linear.weight.data)
    packed = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    linear.weight.data = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).T
    return packed.state_dict(), linear


def gptq(linear, settings):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization.gptq import GPTQ

    bits, group, inputs = settings["bits"], settings["group_size"], linear.in_features
    solver = GPTQ(linear)
    solver.quantizer.configure(bits, perchannel=True, sym=settings["sym"])
    solver.add_batch(torch.randn(512, inputs) * (0.5 + torch.rand(inputs)), None)
    with mock.patch("torch.cuda.synchronize"):
        scales, zeros, g_idx = solver.fasterquant(group_size=group, actorder=settings["desc_act"])
    packed = QuantLinear(bits, group, inputs, linear.out_features, bias=True)  # as AutoGPTQ's own files have it
    packed.pack(linear, scales, zeros, g_idx)
    return copy.deepcopy(packed.half().state_dict()), packed.float()


def main(folder):
    for package in ("awq", "awq.modules.linear", "auto_gptq"):
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(Path(folder, *package.split(".")))]
    for unused in ("awq.utils.calib_data", "awq.quantize.scale"):
        sys.modules[unused] = mock.Mock()
    for name in ("GEMM", "GEMV", "Marlin", "GEMVFast"):
        setattr(sys.modules["awq.modules.linear"], f"WQLinear_{name}", None)
    original = tiny_network(**GROUPED)
    for parameter in original.parameters():
        parameter.data = parameter.data.half()
    dense = {name: each.data for name, each in original.named_parameters() if "_proj" not in name}
    save_file(dense, HERE / "dense.safetensors")
    for case, settings in CASES.items():
        network, tensors = copy.deepcopy(original).float(), {}
        for name, linear in [each for each in network.named_modules() if each[0].endswith("_proj")]:
            packed, module = {"awq": awq, "gptq": gptq}[settings["quant_method"]](linear, settings)
            tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in packed.items()}
            network.set_submodule(name, module)
        tensors["logits"] = expected_logits(network, random_tokens(20))[-2:].clone()
        save_file(tensors, HERE / f"{case}.safetensors", {"quantization_config": json.dumps(settings)})


if __name__ == "__main__":
    main(sys.argv[1])
