"""Pre-quantized copies of a checkpoint, packed by each format's own library, and what that library unpacks.

Weights are rounded to the nearest step, with no calibration. As a program: quantizers.py CHECKPOINT FOLDER FORMAT...
AutoAWQ and GPTQModel patch torch and transformers, so only the program imports them.
"""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file

APART = Path(sys.prefix, "quantizers")  # where the Makefile installs those two


def linear_layers(model):
    return {
        name: layer for name, layer in model.named_modules() if type(layer) is torch.nn.Linear and name != "lm_head"
    }


def nearest(weight, bits, group_of, symmetric, negative=False):
    """A layer on the grid, with its scales and zero points [outputs, groups]."""
    top = 2**bits - 1
    groups = [weight[:, group_of == group] for group in range(int(group_of.max()) + 1)]
    low = torch.stack([group.amin(1) for group in groups], 1).clamp(max=0)
    high = torch.stack([group.amax(1) for group in groups], 1).clamp(min=0)
    if symmetric:
        scales = (torch.maximum(high, -low) / (top // 2)).half().float()
        zeros = torch.full_like(scales, top // 2 + 1)
    else:
        scales = ((high - low) / top).half().float()
        zeros = (-low / scales).round().clamp(0, top)
        zeros[0, 0] = 0  # which GPTQ's first format stores as -1
    if negative:  # as AutoRound's are
        scales = torch.where(high > -low, -scales, scales)
    values = (weight / scales[:, group_of] + zeros[:, group_of]).round().clamp(0, top)
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = (values - zeros[:, group_of]) * scales[:, group_of]
    return layer, scales, zeros


def layer_by_layer(model, pack):
    """`pack(weight)` returns a layer's tensors, and what its library makes of them."""
    tensors, unpacked = dict(model.state_dict()), {}
    for name, layer in linear_layers(model).items():
        packed, unpacked[f"{name}.weight"] = pack(tensors.pop(f"{name}.weight"))
        tensors |= {f"{name}.{part}": tensor for part, tensor in packed.items()}
        if "qzeros" in packed and "g_idx" in packed and layer.bias is None:  # as AutoGPTQ does
            tensors[f"{name}.bias"] = torch.zeros(layer.out_features).half()
    return tensors, unpacked


def awq(model, group=64):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def pack(weight):
        layer, scales, zeros = nearest(weight, 4, torch.arange(weight.shape[1]) // group, symmetric=False)
        packed = WQLinear_GEMM.from_linear(layer, 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        return packed.state_dict(), dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).T

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return config, *layer_by_layer(model, pack)


def gptq(model, bits=4, group=64, symmetric=True, desc_act=False, layout="gptq", negative=False):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    def pack(weight):
        outputs, inputs = weight.shape
        group_of = torch.arange(inputs) // (inputs if group < 0 else group)
        if desc_act:  # layers that read the same input have the same order
            group_of = group_of[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
        layer, scales, zeros = nearest(weight, bits, group_of, symmetric, negative)
        sizes = {"in_features": inputs, "out_features": outputs}
        packed = TorchLinear(bits=bits, group_size=group, sym=symmetric, desc_act=desc_act, bias=False, **sizes)
        packed.pack_original(layer, scales, zeros, group_of.int())
        packed.post_init()
        half, packed.scales = packed.scales, packed.scales.float()
        unpacked = packed.dequantize_weight().T.float()
        if layout == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
        return {name: getattr(packed, name) for name in ("qweight", "qzeros", "g_idx")} | {"scales": half}, unpacked

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": desc_act}
    return config | {"checkpoint_format": layout}, *layer_by_layer(model, pack)


def compressed(model, layout, **weights):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = {"targets": ["Linear"], "weights": weights}
    if layout != "pack-quantized":
        kind = weights.get("type", "int")
        scheme["input_activations"] = {"num_bits": 8, "type": kind, "strategy": "tensor", "dynamic": False}
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for layer in linear_layers(model).values():
        rows, groups = (*layer.weight_scale.shape, 1)[:2]
        blocks = layer.weight.data.reshape(rows, len(layer.weight) // rows, groups, -1)
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), layer.quantization_scheme.weights)
        layer.weight_scale.data = scales.half().float().reshape(layer.weight_scale.shape)
        layer.weight_zero_point.data = zeros.reshape(layer.weight_scale.shape)
        layer.quantization_status = "frozen"
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    config = compressor.quantization_config.model_dump(mode="json")
    compressor.decompress_model(model)
    return config, tensors, {f"{name}.weight": layer.weight.data for name, layer in linear_layers(model).items()}


def fp8(model, block=(32, 64)):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=config)

    def pack(weight):
        made = Fp8Quantize(quantizer)._quantize_one("layer.weight", weight)
        packed = {name.removeprefix("layer."): tensor for name, tensor in made.items()}
        return packed, Fp8Dequantize(quantizer)._dequantize_one(
            packed["weight"], packed["weight_scale_inv"], torch.float32
        )

    return json.loads(config.to_json_string(use_diff=False)), *layer_by_layer(model, pack)


_packed = partial(compressed, layout="pack-quantized")
_floats = partial(compressed, layout="float-quantized", num_bits=8, type="float")
FORMATS = {
    "awq": awq,
    "gptq": gptq,
    "gptq, asymmetric in activation order": partial(gptq, symmetric=False, desc_act=True),
    "gptq, v2 in groups of 32": partial(gptq, symmetric=False, group=32, layout="gptq_v2"),
    "gptq, negative scales by channel": partial(gptq, group=-1, negative=True),
    "gptq, int8": partial(gptq, bits=8),
    "gptq, int8 asymmetric by channel": partial(gptq, bits=8, group=-1, symmetric=False),
    "compressed, w4a16": partial(_packed, num_bits=4, strategy="group", group_size=64),
    "compressed, w4a16 asymmetric": partial(_packed, num_bits=4, strategy="group", group_size=64, symmetric=False),
    "compressed, w8a16": partial(_packed, num_bits=8, strategy="channel"),
    "compressed, w8a8": partial(compressed, layout="int-quantized", num_bits=8, strategy="channel"),
    "compressed, fp8 by tensor": partial(_floats, strategy="tensor"),
    "compressed, fp8 by channel": partial(_floats, strategy="channel"),
    "compressed, fp8 by block": partial(_floats, strategy="block", block_structure=[32, 64]),
    "fp8": fp8,
}


def write(checkpoint, folder, name):
    """The checkpoint in FOLDER/NAME, and the library's float32 weights in FOLDER/NAME.pt."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        config, tensors, unpacked = FORMATS[name](model)
    place = shutil.copytree(checkpoint, folder / name, ignore=shutil.ignore_patterns("*.safetensors", ".*"))
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, place / "model.safetensors")
    settings = json.loads((place / "config.json").read_text()) | {"quantization_config": config}
    (place / "config.json").write_text(json.dumps(settings))
    torch.save(unpacked, folder / f"{name}.pt")


def write_apart(checkpoint, folder, names):
    environment = os.environ | {"PYTHONPATH": str(APART), "TORCHDYNAMO_DISABLE": "1"}
    done = subprocess.run([sys.executable, __file__, checkpoint, folder, *names], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


if __name__ == "__main__":
    sys.modules["datasets"] = mock.MagicMock(__spec__=mock.Mock())  # which they import for calibration
    for asked in sys.argv[3:]:
        write(Path(sys.argv[1]), Path(sys.argv[2]), asked)
