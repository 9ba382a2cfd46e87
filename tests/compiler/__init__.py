"""The cache, and `compile` folders."""
