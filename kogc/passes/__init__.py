"""Graph -> graph: each module is one pass, apart from `order`, which lists them, and the analysis in `ownership`."""
