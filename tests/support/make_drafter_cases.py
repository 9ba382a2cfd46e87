"""Writes tests/drafters/: for each case in drafters.py, a text and an oracle's fp32 logits for its drafts.

`tokens` is a prompt of `prompt` tokens and the target's greedy continuation. `logits[i, j]` is for draft j + 1 when
tokens[: prompt + 1 + i] are known, over the draft vocabulary. The prompt is the first of a seeded series for which no
argmax and no choice of experts is close, in the target or the drafter.

The oracles:
- DeepSeek-V3 and Qwen3-Next: transformers' MtpModel. Qwen3-Next's config announces no head, so we tell it of one.
- DeepSeek-V4: transformers has no head for it. Its own layer, stream mixer and norms are composed here as in vLLM's
  models/deepseek_v4/nvidia/mtp.py, except that the embedding at position 0 is not zeroed.
- EAGLE-3: speculators' Eagle3DraftModel. DFlash: z-lab's DFlashDraftModel.
A tap after the last layer is taken before the final norm, as vLLM does; transformers' `hidden_states` has it after.

Needs `pip install torch transformers==5.27.1 ml_dtypes`, then speculators==0.9.0, hs-connectors and dflash==0.1.0 with
--no-deps, and what those import (datasets, loguru, openai, psutil, pydantic-settings); the tests do not.
Run: python -m tests.support.make_drafter_cases [CASE...]
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from dflash.model import DFlashDraftModel, extract_context_feature
from safetensors.torch import load_file, save_file
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.support import paths
from tests.support.drafters import DRAFTERS, renamed, write_drafter
from tests.support.make_expert_cases import E2M1

PROMPT, ANSWER, STEPS, DRAFTS = 11, 7, 6, 3
LOGIT_GAP = 0.03  # of the row's largest magnitude
CHOICE_GAP = 0.02  # of the standard deviation of the scores that compete
EAGER = {"dtype": torch.float32, "attn_implementation": "eager"}


class Choices(TorchFunctionMode):
    """Notes, for each top-k that runs, which rows are clear of a tie."""

    def __init__(self, model_type):
        super().__init__()
        self.clear, self.grouped = [], model_type == "deepseek_v3"

    def __torch_function__(self, function, types, args=(), kwargs=None):
        # A group's score is the sum of its best two, which a tie does not upset.
        if function in (torch.topk, torch.Tensor.topk) and not (self.grouped and args[0].ndim == 3):
            scores, k = args[0].sort(descending=True).values, args[1] if len(args) > 1 else kwargs["k"]
            if k < scores.shape[-1]:
                scores = scores.where(scores > -1e30, torch.nan)
                spread = (scores - scores.nanmean(-1, keepdim=True)).square().nanmean(-1).sqrt()
                self.clear.append(~(scores[..., k - 1] - scores[..., k] <= CHOICE_GAP * spread))
        return function(*args, **kwargs or {})


def clear_winner(logits):
    first, second = logits.topk(2).values.unbind(-1)
    return first - second > LOGIT_GAP * logits.abs().amax(-1)


def fp4(codes, exponents):
    values = E2M1[torch.stack([codes & 15, codes >> 4], -1).long()].reshape(*exponents.shape, 32)
    return (values * 2.0 ** (exponents[..., None].float() - 127)).flatten(-2)


def dequantised(folder):
    stored = load_file(folder / "model.safetensors")
    for name in [name for name in stored if name.endswith(("_scale_inv", ".scale", "_scales"))]:
        scales = stored.pop(name)
        if name.endswith("_scales"):
            stem = name.removesuffix("_scales")
            stored[stem] = fp4(stored.pop(f"{stem}_blocks"), scales).transpose(1, 2)
            continue
        key = name.removesuffix("_scale_inv").replace(".scale", ".weight")
        codes = stored[key]
        if codes.dtype == torch.int8:
            stored[key] = fp4(codes.view(torch.uint8), scales.view(torch.uint8))
        else:
            spread = scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)
            stored[key] = codes.float() * spread[: len(codes), : codes.shape[1]]
    return {
        name: (value.float() if value.is_floating_point() else value).contiguous() for name, value in stored.items()
    }


def load(config, tensors, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k != "quantization_config"}))
    save_file(tensors, folder / "model.safetensors")
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager", output_loading_info=True, **EAGER
    )
    assert not report["missing_keys"], report
    return model


def run(model, tokens):
    """The residual entering each layer and leaving the last, and the state after the final norm."""
    residuals, layers = [], model.model.layers
    hooks = [layers[0].register_forward_pre_hook(lambda _, args: residuals.append(args[0]))]
    hooks += [layer.register_forward_hook(lambda _, args, out: residuals.append(out)) for layer in layers]
    final = model.model(tokens, use_cache=False).last_hidden_state
    for hook in hooks:
        hook.remove()
    return residuals, final


def chain(step, known, hidden):
    """Drafts with a head that maps the next tokens and the states of all rows to new states and logits."""
    tokens = known[:, 1:]
    for _ in range(DRAFTS):
        states, logits = step(tokens, hidden)
        yield logits[0, -1]
        tokens, hidden = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1), torch.cat([hidden, states[:, -1:]], 1)


def mtp(target):
    lender = copy.deepcopy(target)
    if target.config.model_type == "qwen3_next":
        lender.config.num_mtp_layers, lender.config.mtp_layer_types = 1, ["full_attention"]
        del lender.model.layers[-1]  # MtpModel takes its norm's class from the last layer, and DeltaNet's is gated
    else:
        lender._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{target.config.num_hidden_layers}\."]
    head = MtpModel.from_pretrained(lender).eval()

    def step(tokens, hidden):
        states = head.forward_layer(0, hidden, torch.arange(tokens.shape[1])[None] + 1, None, input_ids=tokens)
        return states, head.shared_head(states)

    return lambda known, residuals, final: chain(step, known, final)


def deepseek_v4_mtp(config, tensors, scratch):
    own = renamed(tensors, "mtp.0.", "")
    outer = {name: own.pop(name) for name in list(own) if name.startswith(("hc_head_", "norm."))}
    enorm, hnorm, e_proj, h_proj = (own.pop(f"{name}.weight") for name in ("enorm", "hnorm", "e_proj", "h_proj"))
    outer |= {name: tensors[name] for name in ("embed.weight", "head.weight")}
    one_layer = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
    head = load(config | one_layer, outer | renamed(own, "", "layers.0."), scratch / "head")

    def norm(gain, x):
        return torch.func.functional_call(head.model.norm, {"weight": gain}, x)

    def step(tokens, hidden):
        embedded = norm(enorm, head.model.embed_tokens(tokens)) @ e_proj.T
        streams = norm(hnorm, hidden) @ h_proj.T + embedded[:, :, None]
        with head.model.layers[0].register_forward_pre_hook(lambda _, args: (streams,)):
            residuals, final = run(head, tokens)
        return residuals[-1], head.lm_head(final)

    return lambda known, residuals, final: chain(step, known, residuals[-1])


def eagle3(target, folder):
    config, tensors = json.loads((folder / "config.json").read_text()), dequantised(folder)
    if "transformer_layer_config" not in config:
        config = {"transformer_layer_config": config, "draft_vocab_size": config["draft_vocab_size"]}
        tensors = {name.replace("midlayer.", "layers.0."): value for name, value in tensors.items()}
        tensors["embed_tokens.weight"] = target.model.embed_tokens.weight
    config = Eagle3SpeculatorConfig(**config)
    config.transformer_layer_config._attn_implementation = "eager"
    model = Eagle3DraftModel(config).float().eval()
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    assert not unexpected and all(name.startswith("verifier_") for name in missing)
    depth = target.config.num_hidden_layers
    taps = config.eagle_aux_hidden_state_layer_ids or [2, depth // 2, depth - 3]

    def drafts(known, residuals, final):
        # This forward is for training: a row's step j reads the token j rows on. So our drafts go in as further rows.
        tokens, hidden, last = known[:, 1:], torch.cat([residuals[i] for i in taps], -1), known.shape[1] - 2
        outputs = []
        for j in range(DRAFTS):
            with model.lm_head.register_forward_hook(lambda _, args, out: outputs.append(out)):
                model(hidden, tokens, torch.zeros_like(tokens), ttt_steps=j + 1)
            yield outputs[-1][0, last]
            token = outputs[-1][:, last, None].argmax(-1)
            tokens = torch.cat([tokens, token if model.d2t is None else token + model.d2t[token]], 1)
            hidden = torch.cat([hidden, torch.zeros_like(hidden[:, :1])], 1)

    return drafts


def dflash(target, folder):
    model, report = DFlashDraftModel.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]

    def drafts(known, residuals, final):
        block = torch.tensor([[known[0, -1], *[model.mask_token_id] * DRAFTS]])
        states = model(
            position_ids=torch.arange(known.shape[1] + DRAFTS)[None],
            noise_embedding=target.model.embed_tokens(block),
            target_hidden=extract_context_feature(residuals, model.target_layer_ids),
        )
        return model.compute_logits(states[0, 1:], target.lm_head)

    return drafts


def texts(target):
    """Endless seeded prompts with their continuations, where these are varied and no choice in them is close."""
    generator = torch.Generator().manual_seed(0)
    while True:
        tokens = torch.randint(3, target.config.vocab_size, (256, PROMPT), generator=generator)
        while len(tokens) and tokens.shape[1] < PROMPT + ANSWER:
            with Choices(target.config.model_type) as choices:
                logits = target(tokens, use_cache=False).logits[:, -1]
            keep = clear_winner(logits) & (logits.argmax(-1) != target.config.eos_token_id)
            for clear in choices.clear:
                keep &= clear.reshape(len(tokens), -1).all(1)
            tokens = torch.cat([tokens, logits.argmax(-1, keepdim=True)], 1)[keep]
        yield from (text[None] for text in tokens if len(text[PROMPT:].unique()) >= ANSWER - 2)


def draft_logits(target, drafts, tokens):
    """None if any choice is close, or if the drafts repeat so much that a wrong chain would not show."""
    (residuals, final), rows = run(target, tokens), []
    for read in range(PROMPT, PROMPT + STEPS):
        each = iter(drafts(tokens[:, : read + 1], [r[:, :read] for r in residuals], final[:, :read]))
        for _ in range(DRAFTS):
            with Choices(target.config.model_type) as choices:
                rows.append(next(each))
            # A head has one layer, so the experts of earlier rows do not reach the last.
            if not clear_winner(rows[-1]) or not all(clear[-1] for clear in choices.clear):
                return None
    logits = torch.stack(rows).reshape(STEPS, DRAFTS, -1)
    return logits if logits.argmax(-1).diff().ne(0).sum(0).min() >= STEPS // 2 else None


def oracles(name, scratch):
    model, draft = write_drafter(name, scratch)
    config, tensors = json.loads((model / "config.json").read_text()), dequantised(model)
    target = load(config, tensors, scratch / "target")
    if (model / "golden.npz").exists():
        golden = np.load(model / "golden.npz")
        logits = target(torch.tensor(golden["tokens"])[None]).logits[0]
        np.testing.assert_allclose(logits, golden["logits"], atol=1e-3)
    if draft != "mtp":
        return target, (dflash if name == "dflash" else eagle3)(target, draft)
    return target, deepseek_v4_mtp(config, tensors, scratch) if name == "deepseek_v4" else mtp(target)


def write_case(name, path, scratch):
    target, drafts = oracles(name, scratch)
    for tokens in texts(target):
        if (logits := draft_logits(target, drafts, tokens)) is not None:
            np.savez(path, tokens=tokens[0].numpy(), prompt=PROMPT, logits=logits.numpy())
            return


if __name__ == "__main__":
    folder = paths.ROOT / "tests" / "drafters"
    folder.mkdir(exist_ok=True)
    for name in sys.argv[1:] or DRAFTERS:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            write_case(name, folder / f"{name}.npz", Path(scratch))
