"""Writes layout_cases.npz: one matrix in each quantised layout, with its config and values, all from its own tool.

Needs `pip install torch transformers accelerate loguru pulp omegaconf onnxslim ninja`, and with `--no-deps`:
compressed-tensors==0.21.0 nvidia-modelopt==0.49.0 amd-quark==0.13 autoawq==0.2.7 auto-gptq==0.7.1 gptqmodel==7.7.0.
OLD is a folder that holds compressed-tensors 0.13, which still had scattered groups. The tests need none of these.
Run: python -m tests.support.make_layout_cases OLD
"""

import ast
import importlib.util
import json
import runpy
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import torch
from safetensors.torch import load_file, save

MODULE = "model.layers.0.mlp.down_proj"
ROWS, COLUMNS = 12, 256  # the rows do not fill their last word of zero points


def weights(rows=ROWS, columns=COLUMNS):
    """Groups and blocks differ in size. Five rows repeat, so that the file compresses well."""
    torch.manual_seed(rows)
    own = 5
    found = (torch.randn(own, columns) + 0.3) * torch.rand(own, columns // 32).add(0.2).repeat_interleave(32, 1)
    return found[torch.arange(rows) % own] * (1 + torch.arange(rows)[:, None] // 128) * 0.05


def linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    layer.weight.data = weight
    return layer


def scattered(group):
    return (torch.randperm(COLUMNS, generator=torch.Generator().manual_seed(1)) // group).int()


def file_of(package, path):
    return Path(importlib.util.find_spec(package).submodule_search_locations[0]) / path


def definition(package, path, name, **names):
    """One function or class of a package that cannot be imported without a GPU's libraries."""
    found = [each for each in ast.parse(file_of(package, path).read_text()).body if getattr(each, "name", "") == name]
    names |= {"torch": torch, "nn": torch.nn}
    exec(compile(ast.Module(found, []), path, "exec"), names)
    return names[name]


def compressed(format, preset, dtype=torch.bfloat16, shape=(), **changes):
    from compressed_tensors import compressors, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    given = quantization.preset_name_to_scheme(preset, ["Linear"]).model_dump()
    scheme = quantization.QuantizationScheme(**given | {"weights": given["weights"] | changes})
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=format, ignore=["lm_head"])
    own, weight = scheme.weights, weights(*shape).to(dtype)
    order = scattered(own.group_size) if "actorder" in changes else None
    block = own.block_structure or (len(weight) if own.strategy == "tensor" else 1, own.group_size or weight.shape[1])
    ordered = weight if order is None else weight[:, order.argsort()]
    blocks = [each.split(block[1], 1) for each in ordered.split(block[0])]
    low, high = (torch.tensor([[end(each) for each in row] for row in blocks]) for end in (torch.min, torch.max))
    whole = generate_gparam(low.min(), high.max()) if own.strategy == "tensor_group" else None
    scale, zero = calculate_qparams(*(x[0] if own.strategy == "tensor" else x for x in (low, high)), own, whole)
    compressor = compressors.BaseCompressor.get_value_from_registry(format)
    stored = {"weight_scale": scale, "weight_zero_point": zero} | ({"weight_global_scale": whole} if whole else {})
    if order is None:
        stored = compressor.compress(stored | {"weight": weight}, scheme)
        values = compressor.decompress(widened(stored), scheme)["weight"]
    else:
        stored |= {"weight_g_idx": order} | compressor().compress_weight(weight, scale, own, zero, order)
        values = compressor().decompress_weight(widened(stored), own)
    return config.model_dump(mode="json"), stored, values


def widened(stored):
    """So that the tool computes in fp32."""
    return {name: x.float() if x.dtype in (torch.bfloat16, torch.float16) else x for name, x in stored.items()}


def compressed_cases():
    yield "fp8 tensor", compressed("float-quantized", "FP8")
    yield "fp8 channel", compressed("float-quantized", "FP8_DYNAMIC")
    yield "fp8 block", compressed("float-quantized", "FP8_BLOCK", shape=(136, 256))
    yield "fp8 group", compressed("naive-quantized", "FP8_DYNAMIC", strategy="group", group_size=64)
    yield "w8a8", compressed("int-quantized", "W8A8")
    yield "w8a8 zeros", compressed("int-quantized", "W8A8", symmetric=False)
    yield "w8a16", compressed("pack-quantized", "W8A16", strategy="channel", group_size=None)
    yield "w8a16 zeros", compressed("pack-quantized", "W8A16", strategy="group", group_size=64, symmetric=False)
    yield "w8a16 g32 f16", compressed("pack-quantized", "W8A16", torch.float16, strategy="group", group_size=32)
    yield "int4", compressed("pack-quantized", "W4A16")
    yield "int4 g32", compressed("pack-quantized", "W4A16", group_size=32)
    yield "int4 g32 f16", compressed("pack-quantized", "W4A16", torch.float16, group_size=32)
    yield "int4 zeros f32", compressed("pack-quantized", "W4A16_ASYM", torch.float32)
    yield "int4 channel zeros", compressed("pack-quantized", "W4A16_ASYM", strategy="channel", group_size=None)
    yield "int4 unpacked zeros", compressed("int-quantized", "W4A16_ASYM")
    yield "nvfp4", compressed("nvfp4-pack-quantized", "NVFP4")
    yield "mxfp4", compressed("mxfp4-pack-quantized", "MXFP4")
    yield "mxfp8", compressed("mxfp8-quantized", "MXFP8")
    for name in [name for name in sys.modules if name.startswith("compressed_tensors")]:
        del sys.modules[name]
    sys.path.insert(0, sys.argv[1])
    yield "int4 actorder", compressed("pack-quantized", "W4A16", group_size=32, actorder="group")
    yield "int4 actorder zeros", compressed("pack-quantized", "W4A16_ASYM", actorder="group")


def modelopt_cases():
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization import qtensor

    def case(algorithm, codes, scales, values, **others):
        own = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"], **others}
        stored = {"weight": codes._quantized_data, "input_scale": torch.tensor(0.5), **scales}
        return convert_hf_quant_config_format({"quantization": own}), stored, values

    for algorithm, weight, options, shape in (
        ("FP8", weights(), {}, ()),
        ("FP8_PER_CHANNEL_PER_TOKEN", weights(), {"axis": 0}, (ROWS,)),
        ("FP8_PB_WO", weights(136), {"block_sizes": {-1: 128, -2: 128}}, (2, 1, 2, 1)),
    ):
        codes, scale = qtensor.FP8QTensor.quantize(weight, **options)
        values = codes.dequantize(scale=scale, block_sizes=options.get("block_sizes"))
        yield algorithm.lower(), case(algorithm, codes, {"weight_scale": scale.reshape(shape)}, values)
    codes, scale = qtensor.MXFP8QTensor.quantize(weights())
    yield "mxfp8", case("MXFP8", codes, {"weight_scale": scale}, codes.dequantize(scale=scale))
    codes, scale = qtensor.MXFP4QTensor.quantize(weights(), 32)
    values = codes.dequantize(scale=scale, block_sizes={-1: 32})
    yield "mxfp4", case("MXFP4", codes, {"weight_scale": scale.reshape(ROWS, -1)}, values)
    codes, scale, whole = qtensor.NVFP4QTensor.quantize(weights(), 16)
    values = codes.dequantize(scale=scale, double_scale=whole, block_sizes={-1: 16})
    nvfp4 = codes, {"weight_scale": scale, "weight_scale_2": whole}, values
    yield "nvfp4", case("NVFP4", *nvfp4, group_size=16)
    layers = {"model.layers.0.self_attn": {"quant_algo": "FP8"}, "model.layers.0.mlp": {"quant_algo": "W4A16_NVFP4"}}
    yield "mixed", case("MIXED_PRECISION", *nvfp4, quantized_layers=layers)


def quark_cases():
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors, import_model_from_safetensors
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1}
    for name in ("fp8", "ptpc_fp8", "mxfp4", "nvfp4"):
        model = LlamaForCausalLM(config := LlamaConfig(vocab_size=32, **sizes)).eval()
        model.get_submodule(MODULE).weight.data = weights(32, 64)
        quantiser = ModelQuantizer(LLMTemplate.get("llama").get_config(name, kv_cache_scheme="fp8"))
        model = quantiser.freeze(quantiser.quantize_model(model, torch.utils.data.DataLoader(torch.arange(8)[None])))
        with tempfile.TemporaryDirectory() as folder:
            export_safetensors(model, folder)
            settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
            stored = load_file(Path(folder, "model.safetensors"))
            layer = import_model_from_safetensors(LlamaForCausalLM(config), folder).get_submodule(MODULE)
        values = layer._get_qweight(layer.weight)
        yield name, (settings, {k[len(MODULE) + 1 :]: x for k, x in stored.items() if k.startswith(MODULE)}, values)


def on_a_grid(bits, group, order, is_symmetric, least=0):
    """A layer whose weights round well to these scales and zero points, which are [row, group]."""
    torch.manual_seed(bits + group)
    rows, groups = 32, COLUMNS // group
    scales = torch.randint(1, 8, (rows, groups)) / 2048
    zeros = torch.full((rows, groups), 2**bits // 2) if is_symmetric else torch.randint(least, 2**bits, (rows, groups))
    codes = torch.randint(2**bits, (3, COLUMNS))[torch.arange(rows) % 3]
    return linear(((codes - zeros[:, order]) * scales[:, order]).half()), scales.half(), zeros.half()


def awq_cases():
    packer = definition("awq", "modules/linear/gemm.py", "WQLinear_GEMM", get_best_device=lambda: "cpu")
    dequantise = runpy.run_path(file_of("awq", "utils/packing_utils.py"))["dequantize_gemm"]
    layer, scales, zeros = on_a_grid(4, 64, torch.arange(COLUMNS) // 64, False)
    own = packer.from_linear(layer, 4, 64, scales=scales.T, zeros=zeros.T)
    settings = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "GEMM"}
    yield "int4", (settings, own.state_dict(), dequantise(own.qweight, own.qzeros, own.scales.float(), 4, 64).T)


def gptq(bits, group, version="gptq", desc_act=False, sym=False):
    packer = runpy.run_path(file_of("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py"))["QuantLinear"]
    size = COLUMNS if group == -1 else group
    order = scattered(size) if desc_act else (torch.arange(COLUMNS) // size).int()
    layer, scales, zeros = on_a_grid(bits, size, order, sym, 1)  # AutoGPTQ cannot pack a zero point of 0
    own = packer(bits, group, COLUMNS, layer.out_features, True)
    own.pack(layer, scales, zeros, order)
    values = own(torch.eye(COLUMNS).half()).T.float()
    if version == "gptq_v2":
        own.qzero_format, names = Mock(), {"BaseQuantLinear": packer, "log": Mock()}
        to_v2 = definition("gptqmodel", "utils/model.py", "convert_gptq_v1_to_v2_format_module", **names)
        to_v2(own, bits, torch.int32)
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act, "sym": sym}
    return settings | {"checkpoint_format": version}, own.state_dict(), values


def gptq_with_zeros_of_0():
    """GPTQModel writes v1 by subtracting from whole words, so a zero point of 0 borrows from its neighbour."""
    settings, stored, values = gptq(4, 128, "gptq_v2")
    values[0, :128] += (stored["qzeros"][0, 0] & 15) * stored["scales"][0, 0].float()
    stored["qzeros"][0, 0] &= ~15
    names = {"BaseQuantLinear": Mock, "QuantizeConfig": Mock, "log": Mock()}
    to_v1 = definition("gptqmodel", "utils/model.py", "convert_gptq_v2_to_v1_format_module", **names)
    to_v1(Mock(qzeros=stored["qzeros"], bits=4), Mock(bits=4))
    return settings | {"checkpoint_format": "gptq"}, stored, values


def gptq_cases():
    yield "int4 borrowing", gptq_with_zeros_of_0()
    yield "int4", gptq(4, 128, sym=True)
    yield "int4 v2", gptq(4, 32, "gptq_v2", sym=True)
    yield "int4 desc_act", gptq(4, 64, desc_act=True)
    yield "int4 one group", gptq(4, -1, desc_act=True)
    yield "int8", gptq(8, 128)
    yield "int8 v2 desc_act", gptq(8, 32, "gptq_v2", desc_act=True)


def main():
    tools = {"modelopt": modelopt_cases, "quark": quark_cases, "awq": awq_cases, "gptq": gptq_cases}
    arrays, configs = {}, {}
    for tool, cases in (tools | {"compressed": compressed_cases}).items():
        for name, (settings, stored, values) in cases():
            configs[key := f"{tool} {name}"] = settings
            file = save({f"{MODULE}.{part}": x.contiguous() for part, x in stored.items()})
            arrays |= {f"{key}/file": np.frombuffer(file, np.uint8), f"{key}/values": values.detach().float().numpy()}
    np.savez_compressed(Path(__file__).with_name("layout_cases.npz"), configs=json.dumps(configs).encode(), **arrays)


if __name__ == "__main__":
    main()
