"""Counts the work on a token's critical path, by running one block's consumer warps through the real machine code.

Every wait is already satisfied, and no producer runs. Control flow and addresses are exact; weights, caches and the
results of matrix instructions are zeros. docs/counts.md has the method and the figures.
"""
