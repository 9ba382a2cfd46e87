"""MODEL -> a kernel and its manifest, from the pipeline, the cache or a `compile` folder."""
