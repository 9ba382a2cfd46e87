"""The emitter, and the device headers."""
