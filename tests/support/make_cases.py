"""Writes tests/cases/: tiny seeded checkpoints, saved by transformers, with its fp32 logits.

Needs `pip install torch transformers==5.27.1`; the tests do not.
Run: python -m tests.support.make_cases
"""

import shutil

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import paths

TOKENS = 100  # past every window, and over several cache chunks
COMMON = {
    "num_hidden_layers": 2,
    "vocab_size": 131,
    "max_position_embeddings": 256,
    "eos_token_id": 2,
    "bos_token_id": 1,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"original_max_position_embeddings": 64}

# Between them: each stored type, sharding, tying, biases, each RoPE scaling, a window, and sizes that divide nothing.
CASES = {
    "llama": (torch.bfloat16, "1GB", {
        "hidden_size": 72, "intermediate_size": 101, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 20,
        "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_theta": 5000.0, **LLAMA3, **TRAINED},
    }),
    "qwen2": (torch.float16, "40KB", {
        "hidden_size": 80, "intermediate_size": 64, "num_attention_heads": 5, "num_key_value_heads": 1,
        "use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1,
        "rope_parameters": {"rope_theta": 10000.0, "rope_type": "linear", "factor": 2.0},
    }),
    "qwen3": (torch.float32, "1GB", {
        "hidden_size": 50, "intermediate_size": 70, "num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 32,
        "rms_norm_eps": 0.01, "rope_parameters": {"rope_theta": 10000.0, "rope_type": "yarn", "factor": 4.0, **TRAINED},
    }),
}  # fmt: skip


def write_case(family, dtype, shard_size, settings, folder):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **COMMON, **settings))
    for name, value in model.named_parameters():
        spread = value.shape[-1] ** -0.5 if value.ndim > 1 else 0.3
        value.data = torch.randn_like(value) * spread + ("norm" in name)
    shutil.rmtree(folder, ignore_errors=True)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tokens = torch.randint(COMMON["vocab_size"], (1, TOKENS))
    with torch.no_grad():
        np.savez(folder / "golden.npz", tokens=tokens[0].numpy(), logits=oracle(tokens).logits[0].numpy())


if __name__ == "__main__":
    for family, case in CASES.items():
        write_case(family, *case, paths.CASES / family)
