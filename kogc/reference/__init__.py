"""The graph run in NumPy, with no schedule and no kernel."""
