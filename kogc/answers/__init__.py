"""A model's tokens as content, reasoning and tool calls. `kogc run` and the server share it, so it needs no extra."""
