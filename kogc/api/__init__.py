"""What `kogc.load` does: it picks a device and a backend, and gives an engine."""
