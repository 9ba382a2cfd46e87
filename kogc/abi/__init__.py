"""What the compiler, the runtime and the kernel agree on: structs, the manifest, the packed weights and the sampler."""
