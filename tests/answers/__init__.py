"""Reading a model's answer."""
