"""The host's view of templates/abi.h, which defines and describes all of this."""

from __future__ import annotations

import ctypes

import numpy as np

from kogc.abi.declarations import Declarations

_HEADER = Declarations("templates/abi.h")


class Launch(ctypes.Structure):
    _fields_ = _HEADER.fields("Launch")


class Stream(ctypes.Structure):
    _fields_ = _HEADER.fields("Stream")


class Segment(ctypes.Structure):
    _fields_ = _HEADER.fields("Segment")


FAULT, RECORD = np.dtype(_HEADER.fields("Fault")), np.dtype(_HEADER.fields("Record"))
IN_BLOCK, IN_PEER_BUFFER, WIDE_PHASE = map(_HEADER.constant, ("IN_BLOCK", "IN_PEER_BUFFER", "WIDE_PHASE"))
BAD_CACHE_ROW, BAD_PRODUCT, BAD_LOGIT = map(_HEADER.constant, ("BAD_CACHE_ROW", "BAD_PRODUCT", "BAD_LOGIT"))
NO_TOKEN, HOST_STOP, HOST_ABORT = map(_HEADER.constant, ("NO_TOKEN", "HOST_STOP", "HOST_ABORT"))
ENDS_SHORT_STEP, ENDS_STEP = map(_HEADER.constant, ("SHORT_STEP", "STEP"))
TRACED_STEPS = 4  # a traced kernel keeps its last so many
