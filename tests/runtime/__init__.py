"""Loading and running a kernel."""
