"""What a stored binary relies on."""
