"""RoPE's settings in each spelling.

With torch and transformers 5.27.1, `python -m tests.support.rope_cases` saves the logits that they give.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.paths import CASES

SAVED = Path(__file__).with_suffix(".npz")
TOKENS, KEPT = [7 * place % 61 for place in range(40)], 2
TRAINED = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
LONG = {"type": "longrope", "short_factor": [1 + i / 4 for i in range(10)], "long_factor": list(range(2, 12))}
PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 100.0}


class Case(NamedTuple):
    keys: dict  # in place of the checkpoint's `rope_parameters`
    checkpoint: str = "llama"
    context: int | None = None

    def written(self, parent):
        folder = shutil.copytree(CASES / self.checkpoint, parent / "model")
        config = json.loads((folder / "config.json").read_text())
        del config["rope_parameters"]
        (folder / "config.json").write_text(json.dumps(config | self.keys))
        return folder


ROPES = {
    "nothing": Case({}),
    "an empty scaling": Case({"rope_scaling": {}, "rope_parameters": {"rope_theta": 50.0}}),
    "theta inside the scaling": Case({"rope_scaling": {"type": "linear", "factor": 2, "rope_theta": 50.0}}),
    "theta in both places": Case({"rope_theta": 900.0, "rope_parameters": {"rope_theta": 50.0}}),
    "a scaling added to parameters": Case({"rope_parameters": {"rope_theta": 1e4}, "rope_scaling": YARN}),
    "llama3 with its length on top": Case({"rope_scaling": LLAMA3, TRAINED: 16}),
    "llama3 with no length": Case({"rope_scaling": LLAMA3}),
    "yarn with its length on top": Case({"rope_scaling": YARN, TRAINED: 32}, "qwen3"),
    "yarn with two lengths": Case({"rope_parameters": YARN | {TRAINED: 128}, TRAINED: 32}, "qwen3"),
    "yarn with nulls": Case({"rope_scaling": YARN | {"factor": None, "beta_fast": 0, "beta_slow": None, TRAINED: 32}}),
    "dynamic within its length": Case({"rope_scaling": {"type": "dynamic", "factor": 3.0}}),
    "dynamic past its length": Case(
        {"rope_scaling": {"type": "dynamic", "factor": 3.0}, "max_position_embeddings": 16}, context=64
    ),
    "longrope within its length": Case({"rope_scaling": LONG, TRAINED: 48}),
    "longrope past its length": Case({"rope_scaling": LONG | {TRAINED: 16, "factor": 3.0}}, context=64),
    "longrope with a gain": Case({"rope_parameters": LONG | {TRAINED: 48, "attention_factor": 1.3}}),
    "proportional": Case({"rope_parameters": PROPORTIONAL | {"partial_rotary_factor": 0.45, "factor": 2.0}}),
    "proportional with its share on top": Case({"rope_parameters": PROPORTIONAL, "partial_rotary_factor": 0.5}),
    "proportional where RoPE is partial": Case({"rope_parameters": PROPORTIONAL}, "qwen3_next"),
    "a family's own scaling, and another gate": Case({"swiglu_alpha": 1.0}, "gpt_oss"),
    "latent attention's scale": Case(
        {"rope_scaling": {"type": "linear", "factor": 4.0, "mscale_all_dim": 1.0}}, "deepseek_v2"
    ),
}


def oracle_logits(case, stepwise):
    import torch
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as parent, torch.no_grad():
        folder = case.written(Path(parent))
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **plain)
        rows, cache = [], None
        for ids in [[token] for token in TOKENS] if stepwise else [TOKENS]:
            result = model(torch.tensor([ids]), past_key_values=cache)
            rows, cache = [*rows, *result.logits[0].numpy()], result.past_key_values
        return np.stack(rows[-KEPT:])


if __name__ == "__main__":
    np.savez(SAVED, **{name: oracle_logits(case, name.startswith("dynamic")) for name, case in ROPES.items()})
