"""The vendors' compilers."""
