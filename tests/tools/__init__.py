"""What the commands besides `run` and `serve` do."""
