"""Compares logits, and finds where two runs of a model part."""

from kogc.tools.check.verdict import TOLERANCES, Verdict, compare, read_golden, sample_tokens

__all__ = ["TOLERANCES", "Verdict", "compare", "read_golden", "sample_tokens"]
