"""`kogc.load` and its engine."""
