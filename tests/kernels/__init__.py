"""Whole kernels, from a spec to their logits or their machine code."""
