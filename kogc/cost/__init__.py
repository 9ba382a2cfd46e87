"""The cost model, and the choices that passes and the scheduler make by it."""
