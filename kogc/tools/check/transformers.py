"""Runs a checkpoint in transformers, in fp32, and records what its modules take and give."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kogc.base.errors import KogcError, printable
from kogc.checkpoint.layouts import read_headers
from kogc.formats import FORMATS
from kogc.tools.check.original import Record, Trace


def trace(folder: Path, ids: Sequence[int]) -> Trace:
    _check_formats(folder)
    try:
        import torch
        import transformers
    except ImportError:
        raise KogcError(
            "--against transformers needs kogc's `transformers` extra; run `pip install torch transformers accelerate`"
        ) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = f"transformers {transformers.__version__}"
    try:
        model = _load(folder)
        recorder = _Recorder(model, len(ids))
        with torch.no_grad():
            logits = model(torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()
    except MemoryError:
        raise
    except Exception as error:  # it has no one class for a model that it cannot take
        cause = re.split(r"\.?\n|\. ", str(error).strip())[0][:300] or type(error).__name__
        if "trust_remote_code" in str(error):
            cause = "it needs the checkpoint's own Python, which kogc never runs"
        raise KogcError(
            f"{folder}: {name} cannot run this checkpoint ({printable(cause)}); "
            "save the original's logits, and pass --golden"
        ) from None
    return Trace(name, [*recorder.records, Record(type(model).__name__, False, None, logits, carried=True)])


def _check_formats(folder: Path) -> None:
    """transformers spreads a tensor's scales evenly over it, which is silently wrong where the last block is short."""
    for header in read_headers(folder)[0].values():
        block = FORMATS["fp8"].block if header.format == "fp8" else (1, 1)
        if any(size > each and size % each for size, each in zip(header.shape[::-1], block[::-1], strict=False)):
            raise KogcError(
                f"{header} has shape {list(header.shape)}, and transformers misreads scales on a CPU unless blocks of "
                f"{block[0]} x {block[1]} fill it; check the spec on a 16-bit release of the model, or pass --golden"
            )


def _load(folder: Path) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    here = {"trust_remote_code": False, "local_files_only": True}
    config = AutoConfig.from_pretrained(folder, **here)
    if getattr(config, "quantization_config", None):
        config.quantization_config["dequantize"] = True  # or it rounds activations, with kernels from the hub
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        use_safetensors=True,
        output_loading_info=True,
        **here,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it finds no tensor for `{missing[0]}`")
    return model.float().eval()


class _Recorder:
    """Hooks every module. The layers are the list of modules that holds the most parameters."""

    def __init__(self, model: Any, steps: int) -> None:
        import torch

        self.records: list[Record] = []
        self._steps, self._seen = steps, set[bytes]()
        lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
        layers = list(max(lists, key=lambda module: sum(each.numel() for each in module.parameters()), default=()))
        self._layer: int | None = None
        for name, module in model.named_modules():
            number = layers.index(module) if module in layers else None
            module.register_forward_pre_hook(functools.partial(self._enter, name, number), with_kwargs=True)
            module.register_forward_hook(functools.partial(self._leave, name, number))

    def _enter(self, name: str, number: int | None, _: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        self._add(name, True, arguments or keywords.get("hidden_states"), number == 0)
        if number is not None:
            self._layer = number

    def _leave(self, name: str, number: int | None, _: Any, arguments: Sequence[Any], output: Any) -> None:
        self._add(name, False, output, number is not None)
        if number is not None:
            self._layer = None

    def _add(self, name: str, is_input: bool, value: Any, carried: bool) -> None:
        """Keeps a first tensor that has a row for each position, unless another module has given it already."""
        import torch

        value = value[0] if isinstance(value, tuple | list) and value else value
        if not isinstance(value, torch.Tensor) or not value.is_floating_point() or not value.numel():
            return
        for _ in range(min(2, value.ndim)):  # a batch of one may come first, or be merged into the positions
            if value.shape[0] == self._steps:
                rows = value.float().reshape(self._steps, -1).numpy().copy()
                if (key := hashlib.sha256(rows).digest()) not in self._seen or carried:
                    self._seen.add(key)
                    self.records.append(Record(name, is_input, self._layer, rows, carried))
                return
            if value.shape[0] == 1:
                value = value[0]
