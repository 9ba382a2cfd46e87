"""Llama's sublayers in residuals of many shapes, and Laneformer with its switches."""

import yaml

DEFINE = {
    "n": "rmsnorm(v, hidden)",
    "centred": "n(v - mean(v, hidden))",
    "att": "attention(attn_norm * n(v))",
    "ff": "mlp(ffn_norm * n(v))",
}
RESIDUALS = {
    "post-norm": ["x += attn_norm * n(attention(x))", "x += ffn_norm * n(mlp(x))"],
    "sandwich": ["x += ffn_norm * n(att(x))", "x += attn_norm * n(ff(x))"],
    "half sandwich": ["x += n(att(x))", "x += ff(x)"],
    "parallel": ["x += n(att(x)) + n(ff(x))"],
    "scaled": ["x = 0.9 * x + centred(att(x))", "x = (x + centred(ff(x))) * sigmoid(ffn_norm)"],
    "LayerNorm after": ["x = attn_norm * centred(1.5 * x + attention(x))", "x = ffn_norm * centred(1.5 * x + mlp(x))"],
    "normed twice": ["x = n(x + n(attention(x)))", "x = n(x + n(mlp(x)))"],
    "gated": ["a = att(x); g = sigmoid(mean(a, hidden)); x = g * x + (1 - g) * a", "x += ff(x) * tanh(max(x, hidden))"],
    "rolled": ["x = x[hidden=(index(hidden) + 1) % hidden] + n(att(x))", "x += n(ff(x))"],
    "momentum": ["y = 0.5 * y + n(att(x)); x += y", "y = 0.5 * y + n(ff(x)); x += y"],
    "running sum": ["a = att(x); x += a; y += n(a)", "x += ff(x)"],
    "running scale": ["a = att(x); s = 0.5 * s + mean(a * a, hidden); x += a * rsqrt(s)", "x += ff(x)"],
    "side stream": ["y = tanh(y * attn_norm + 0.5); x += att(x + y)", "x += ff(x)"],
    "late sums": ["a[layer] = att(x); x += a[layer]", "x += ff(x) + (n(a[layer - 1]) if layer else 0)"],
}
SWITCHES = {
    "early": {"early": True},
    "lane head": {"lm_head_type": '("lane")'},
    "no delay": {"delay": 0},
    "long early delay": {"early": True, "delay": 100},
    "replicated head": {"lm_head_type": '("replicate")', "pre_norm_lane_agg": True, "delay": 0},
    "quiet attention": {"use_attention_comm": False, "delay": 0, "own_gains": True},
    "all": {"early": True, "delay": 1, "use_mlp_comm": False, "lm_head_type": '("lane")', "own_gains": True},
}
REAL = {"hidden": 3840, "ffn": 15360, "kv": 8, "group": 2, "dim": 256, "vocab": 262144}
TINY = {"hidden": 48, "ffn": 64, "kv": 2, "group": 2, "dim": 8, "vocab": 96}


def spec_of(folder, name, layers, sizes):
    """Laneformer's sizes are a lane's."""
    spec = {"checkpoint": "random", "params": {"layers": layers, **sizes}}
    if name in SWITCHES:
        spec |= {"extends": "laneformer-2b", "params": spec["params"] | SWITCHES[name]}
    else:
        lines = ["x = embed[token]; y = x; s = 1", "for layer in layers:", *(f"  {each}" for each in RESIDUALS[name])]
        decode = "\n".join([*lines, "logits = lm_head @ (norm * n(x + y))"])
        define = "".join(f"def {each}(v):\n  return {body}\n" for each, body in DEFINE.items() if f"{each}(" in decode)
        spec |= {"extends": "llama-3.2-1b", "define": define, "decode": decode}
    (path := folder / f"{name}-{layers}.yaml").write_text(yaml.safe_dump(spec))
    return path
