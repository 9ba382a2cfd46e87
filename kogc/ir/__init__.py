"""The compiler's data structures: the graph and the schedule. The language itself is in the top-level ir/."""
