"""Laneformer in plain NumPy, from its published maths, with every option. It shares no code with kogc."""

import json

import numpy as np
from safetensors.numpy import save_file


def shapes(c):
    lanes, hidden, dim, vocab = c["num_lanes"], c["hidden_size"], c["head_dim"], c["vocab_size"]
    q, kv = (c[key] * dim // lanes for key in ("num_attention_heads", "num_key_value_heads"))
    ffn, own = c["intermediate_size"] // lanes, not c["replicated_rmsn_scale"]

    def gain(name, own):
        return {f"{name}.scale": (lanes, hidden)} if own else {f"{name}.weight": (hidden,)}

    found = {"model.tok_embeddings.weight": (vocab, hidden)} | gain("model.norm", own and not c["pre_norm_lane_agg"])
    found |= {
        "vocab_parallel": {"lm_head.weight": (lanes, vocab // lanes, hidden)},
        "replicate": {"lm_head.weight": (vocab, hidden)},
        "lane": {"lm_head.linear.weight": (vocab, lanes * hidden)},
    }[c["lm_head_type"]]
    for layer in (f"model.layers.{i}" for i in range(c["num_hidden_layers"])):
        found |= gain(f"{layer}.attention_norm", own) | gain(f"{layer}.ffn_norm", own)
        for name, shape in {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}.items():
            found[f"{layer}.attention.w{name}.weight"] = (lanes, *shape)
        for name, shape in {"1": (ffn, hidden), "3": (ffn, hidden), "2": (hidden, ffn)}.items():
            found[f"{layer}.feed_forward.w{name}.weight"] = (lanes, *shape)
    return found


def write_checkpoint(folder, config):
    random = np.random.default_rng(0)
    tensors = {
        name: (random.normal(1, 0.3, shape) if "norm" in name else random.normal(0, shape[-1] ** -0.5, shape))
        for name, shape in shapes(config).items()
    }
    tensors = {name: tensor.astype(np.float16) for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


def logits(c, tensors, tokens):
    """Values are [position, lane, ...]."""
    lanes, dim, delay, at = c["num_lanes"], c["head_dim"], c["broadcast_delay"], np.arange(len(tokens))
    w = {name.rsplit(".", 1)[0]: tensor.astype(np.float64) for name, tensor in tensors.items()}
    frequency = c["rope_theta"] ** (-np.arange(0, dim, 2) / dim)
    if s := c["rope_scaling"]:
        turns, low = s["original_max_position_embeddings"] * frequency / (2 * np.pi), s["low_freq_factor"]
        kept = np.clip((turns - low) / (s["high_freq_factor"] - low), 0, 1)
        frequency = frequency * (kept + (1 - kept) / s["scaling_factor"])

    def norm(x, name):
        return w[name] * x / np.sqrt(np.mean(x * x, -1, keepdims=True) + c["norm_eps"])

    def apply(name, x):
        return np.einsum("loi,pli->plo", w[name], x)

    def heads(name, x):
        z = apply(name, x).reshape(len(at), lanes, -1, dim)
        return z.repeat(c["num_attention_heads"] // lanes // z.shape[2], 2)

    def rotated(z):
        return (z.view(complex) * np.exp(1j * at[:, None, None, None] * frequency)).view(float)

    def mix(outputs, talks):
        own, i = outputs[-1], len(outputs) - 1
        if i < delay and c["use_early_comm"]:
            return own.sum(1, keepdims=True)
        if i < delay or not talks:
            return np.sqrt(lanes) * own
        return own + np.einsum("lj,pjh->plh", 1 - np.eye(lanes), outputs[i - delay])

    x, a, m = w["model.tok_embeddings"][tokens][:, None].repeat(lanes, 1), [], []
    for i in range(c["num_hidden_layers"]):
        layer, age = f"model.layers.{i}", at[:, None] - at
        q, k, v = (heads(f"{layer}.attention.w{name}", norm(x, f"{layer}.attention_norm")) for name in "qkv")
        seen = (age >= 0) & (age < (c["sliding_window"] if i in c["swa_layers"] else len(at)))
        odds = np.exp(np.einsum("plhd,tlhd->lhpt", rotated(q), rotated(k)) / np.sqrt(dim)) * seen
        mixed = np.einsum("lhpt,tlhd->plhd", odds / odds.sum(-1, keepdims=True), v)
        a.append(apply(f"{layer}.attention.wo", mixed.reshape(len(at), lanes, -1)))
        x = x + mix(a, c["use_attention_comm"])
        gate, up = (apply(f"{layer}.feed_forward.w{name}", norm(x, f"{layer}.ffn_norm")) for name in "13")
        m.append(apply(f"{layer}.feed_forward.w2", gate / (1 + np.exp(-gate)) * up))
        x = x + mix(m, c["use_mlp_comm"])
    h = norm(x.sum(1, keepdims=True) if c["pre_norm_lane_agg"] else x, "model.norm")
    if c["lm_head_type"] == "vocab_parallel":
        return apply("lm_head", h).reshape(len(at), -1)
    return h.reshape(len(at), -1) @ w["lm_head.linear"].T if c["lm_head_type"] == "lane" else h.mean(1) @ w["lm_head"].T
