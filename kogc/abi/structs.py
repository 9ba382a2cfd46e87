"""The `Launch` and `Fault` of templates/launch.h, and the `Record` of templates/trace.h."""

from __future__ import annotations

import ctypes

import numpy as np

from kogc.base import limits

NO_TOKEN = 0xFFFFFFFF
IN_BLOCK, IN_INBOX, WIDE_PHASE = 0xFFFFFFFF, 1 << 31, 1 << 30
BAD_CACHE_ROW, BAD_PRODUCT, BAD_LOGIT = 0xFFFFFFFE, 0xFFFFFFFD, 0xFFFFFFFC
HOST_STOP, HOST_ABORT = 1, 2
FAULT = np.dtype([("step", np.uint32), ("phase", np.uint32), ("word", np.uint32)])
RECORD = np.dtype([("end", np.int64), *((name, np.uint32) for name in ("handoffs", "weights", "barriers", "unused"))])
TRACED_STEPS = 4  # a traced kernel keeps its last so many
_POINTERS = ("streams", "tables", "state", "mail", "prompt", "eos", "logits", "tokens", "stop", "faults")


class Launch(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_uint64) for name in _POINTERS),
        ("seed", ctypes.c_uint64),
        *((name, ctypes.c_int32) for name in ("first_pos", "prompt_length", "steps", "eos_count", "top_k")),
        ("first_tag", ctypes.c_uint32),
        ("temperature", ctypes.c_float),
        ("top_p", ctypes.c_float),
        ("rank", ctypes.c_int32),
        ("wide_tokens", ctypes.c_int32),
        ("inbox", ctypes.c_uint64),
        ("peers", ctypes.c_uint64 * limits.RANKS),
    ]
