"""Writes the mixtures of experts in tests/cases/: seeded, in their publishers' forms, with transformers' fp32 logits.

Needs `pip install torch transformers==5.27.1`; the tests do not.
Run: python -m tests.support.make_expert_cases [CASE...]
"""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import paths

TOKENS = 70  # past the window, and past a chunk of the cache
COMMON = {
    "num_hidden_layers": 2,
    "vocab_size": 67,
    "max_position_embeddings": 256,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
YARN = {"rope_theta": 10000.0, "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LATENT = {
    "num_attention_heads": 3, "num_key_value_heads": 3, "kv_lora_rank": 40, "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8, "v_head_dim": 32, "intermediate_size": 40, "first_k_dense_replace": 1, "n_shared_experts": 1,
    "rope_parameters": {**YARN, "mscale": 0.8, "mscale_all_dim": 0.8},
}  # fmt: skip
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

# Each is a model type, the tensors that are quantised and how, and its settings.
CASES = {
    "gpt_oss": ("gpt_oss", r"experts.*proj$", {"quant_method": "mxfp4"}, {
        "hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
        "num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 9, "swiglu_limit": 1.0,
        "rope_parameters": {**YARN, "truncate": False},
    }),
    "qwen3_moe": ("qwen3_moe", r"_proj\.weight$", FP8, {
        "hidden_size": 136, "intermediate_size": 40, "moe_intermediate_size": 192, "num_attention_heads": 2,
        "num_key_value_heads": 1, "head_dim": 32, "num_experts": 3, "num_experts_per_tok": 2, "norm_topk_prob": False,
        "mlp_only_layers": [0],
    }),
    "deepseek_v2": ("deepseek_v2", "$^", None, {
        **LATENT, "hidden_size": 51, "q_lora_rank": None, "moe_intermediate_size": 21, "n_routed_experts": 9,
        "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2, "topk_method": "group_limited_greedy",
        "n_shared_experts": 2, "routed_scaling_factor": 2.0,
    }),
    "deepseek_v3": ("deepseek_v3", r"_proj.*\.weight$", FP8, {
        **LATENT, "hidden_size": 72, "q_lora_rank": 24, "moe_intermediate_size": 32, "n_routed_experts": 12,
        "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "norm_topk_prob": True, "routed_scaling_factor": 2.5,
    }),
    "kimi": ("deepseek_v3", r"\.experts\.", {
        "quant_method": "compressed-tensors", "format": "pack-quantized",
        "config_groups": {"group_0": {"weights": INT4}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
    }, {
        **LATENT, "hidden_size": 64, "q_lora_rank": 24, "moe_intermediate_size": 96, "n_routed_experts": 7,
        "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "norm_topk_prob": True, "rms_norm_eps": 0.01,
    }),
    "granite_moe": ("granitemoe", "$^", None, {
        "hidden_size": 48, "intermediate_size": 20, "num_attention_heads": 4, "num_key_value_heads": 2,
        "num_local_experts": 7, "num_experts_per_tok": 3, "tie_word_embeddings": True, "embedding_multiplier": 5.0,
        "attention_multiplier": 0.4, "residual_multiplier": 0.6, "logits_scaling": 3.0,
    }),
    "qwen3_next": ("qwen3_next", "$^", None, {
        "hidden_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"], "linear_num_key_heads": 2,
        "linear_num_value_heads": 6, "linear_key_head_dim": 24, "linear_value_head_dim": 10, "num_experts": 5,
        "num_experts_per_tok": 2, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 20,
    }),
    "deepseek_v4": ("deepseek_v4", r"\.w([qo]_[ab]|[123])\.weight$|attn\.wkv", FP8, {
        "hidden_size": 32, "num_attention_heads": 4, "head_dim": 24, "partial_rotary_factor": 1 / 3, "q_lora_rank": 20,
        "o_groups": 2, "o_lora_rank": 16, "sliding_window": 9, "num_hidden_layers": 3, "num_hash_layers": 1,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 10},
        "index_n_heads": 20, "index_head_dim": 12, "index_topk": 3, "n_routed_experts": 5, "num_experts_per_tok": 2,
        "moe_intermediate_size": 32, "swiglu_limit": 1.0, "expert_dtype": "fp4", "rope_parameters": YARN,
    }),
}  # fmt: skip
# transformers saves DeepSeek-V4 under other names than the published ones.
PUBLISHED = {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc_": "hc_head_", r"attn\.norm": "attn.kv_norm"}


def powers_of_two(name, like):
    """DeepSeek-V4's forms: FP4 for routed experts and FP8 otherwise, both with E8M0 scales."""
    (rows, columns), stem = like.shape, name.removesuffix("weight")
    if ".experts." in name:
        values, stored = mxfp4(stem, like.T[None])
        codes, scales = stored[f"{stem}_blocks"][0].flatten(1).view(torch.int8), stored[f"{stem}_scales"][0]
        return values[0].T, {name: codes, f"{stem}scale": scales.view(torch.float8_e8m0fnu)}
    codes, exponents = (
        (torch.randn(rows, columns) * 60).to(torch.float8_e4m3fn),
        torch.randint(118, 120, (-(-rows // 128), 1)),
    )
    scales = exponents.to(torch.uint8).view(torch.float8_e8m0fnu)
    return codes.float() * scales.float().repeat_interleave(128, 0)[:rows], {name: codes, f"{stem}scale": scales}


def fp8(name, like):
    rows, columns = like.shape
    codes = (torch.randn(rows, columns) * 60).to(torch.float8_e4m3fn)
    scales = (0.5 + torch.rand(-(-rows // 128), -(-columns // 128))) / 60 / columns**0.5
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    return codes.float() * spread, {name: codes, f"{name}_scale_inv": scales}


def mxfp4(name, like):
    """transformers keeps these as [expert, in, out]."""
    experts, columns, rows = like.shape
    codes = torch.randint(16, (experts, rows, columns // 32, 32))
    exponents = torch.randint(121, 124, codes.shape[:-1])
    values = (E2M1[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(2).transpose(1, 2)
    blocks = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    return values, {f"{name}_blocks": blocks, f"{name}_scales": exponents.to(torch.uint8)}


def int4(name, like):
    rows, columns = like.shape
    codes = torch.randint(16, (rows, columns))
    scales = ((0.5 + torch.rand(rows, columns // 32)) / 4 / columns**0.5).bfloat16()
    words = (codes.reshape(rows, -1, 8) << 4 * torch.arange(8)).sum(2).to(torch.int32)
    stored = {f"{name}_packed": words, f"{name}_scale": scales, f"{name}_shape": torch.tensor([rows, columns]).int()}
    return (codes - 8) * scales.float().repeat_interleave(32, 1), stored


def write_case(name, model_type, pattern, quantisation, settings, folder, scratch):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **COMMON | settings)).save_pretrained(scratch)
    values, stored = {}, {}
    for key, like in load_file(scratch / "model.safetensors").items():
        if not like.is_floating_point():  # each token's experts
            picks = torch.rand(len(like), settings["n_routed_experts"]).argsort()[:, : like.shape[1]].contiguous()
            values[key], parts = picks, {key: picks}
        elif re.search(pattern, key) and name == "deepseek_v4":
            values[key], parts = powers_of_two(key, like)
        elif re.search(pattern, key):
            values[key], parts = {"fp8": fp8, "mxfp4": mxfp4}.get(quantisation["quant_method"], int4)(key, like)
        else:
            spread = 0.3 if like.ndim == 1 or "bias" in key else like.shape[-1] ** -0.5
            parts = {key: (torch.randn(like.shape) * spread + ("norm" in key)).bfloat16()}
            values[key] = parts[key].float()
        stored |= parts
    save_file({key: value.contiguous() for key, value in values.items()}, scratch / "model.safetensors")
    oracle = AutoModelForCausalLM.from_pretrained(
        scratch, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    tokens = torch.randint(COMMON["vocab_size"], (1, TOKENS))

    config = json.loads((scratch / "config.json").read_text()) | {"dtype": "bfloat16"}
    config |= {"quantization_config": quantisation} if quantisation else {}
    if name == "kimi":
        config = {"model_type": "kimi_k25", "text_config": config}
        stored = {f"language_model.{key}": value for key, value in stored.items()} | {"vision_tower.w": torch.ones(2)}
    for saved, published in PUBLISHED.items() if name == "deepseek_v4" else ():
        stored = {re.sub(saved, published, key): value for key, value in stored.items()}
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(stored, folder / "model.safetensors")
    with torch.no_grad():
        np.savez(folder / "golden.npz", tokens=tokens[0].numpy(), logits=oracle(tokens).logits[0].numpy())


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            write_case(name, *CASES[name], paths.CASES / name, Path(scratch))
