"""Schedule -> one self-contained source file."""
