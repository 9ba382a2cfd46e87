"""`kogc serve`."""
