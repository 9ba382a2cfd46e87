"""Files, and the host."""
