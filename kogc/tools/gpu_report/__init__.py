"""`kogc gpu-report`: everything that a short visit to a GPU should settle. docs/gpu-report.md describes it."""

import importlib

# Jobs inherit these, and a missing dependency shows at once, which is how the Makefile judges a Python.
for module in ("checkpoint.stored", "frontend.elaborate", "compiler.pipeline", "reference.interpreter"):
    importlib.import_module(f"kogc.{module}")
