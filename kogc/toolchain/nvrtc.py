"""NVRTC as a command: `python nvrtc.py LIBRARY SOURCE PTX CUBIN OPTION...`. It imports nothing of kogc's.

A process of its own can be killed in mid-compile, and may load another NVRTC than the one that PyTorch, say, has in
kogc's. NVIDIA's bindings cannot be told which to load.
"""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path


def main(library: str, source: str, ptx: str, cubin: str, *options: str) -> None:
    for builtins in Path(library).parent.glob("libnvrtc-builtins.so.*"):  # some wheels' NVRTC cannot find its own
        ctypes.CDLL(str(builtins))
    nvrtc, program = ctypes.CDLL(library), ctypes.c_void_p()
    nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p

    def call(name: str, *arguments: object) -> None:
        if status := getattr(nvrtc, f"nvrtc{name}")(*arguments):
            log = fetch("ProgramLog").rstrip(b"\0") if name == "CompileProgram" else b""
            sys.exit((log or nvrtc.nvrtcGetErrorString(status)).decode(errors="replace"))

    def fetch(what: str) -> bytes:
        call(f"Get{what}Size", program, ctypes.byref(size := ctypes.c_size_t()))
        call(f"Get{what}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    call("CreateProgram", ctypes.byref(program), Path(source).read_bytes(), source.encode(), 0, None, None)
    call("CompileProgram", program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options)))
    Path(ptx).write_bytes(fetch("PTX").rstrip(b"\0"))
    Path(cubin).write_bytes(fetch("CUBIN"))


if __name__ == "__main__":
    main(*sys.argv[1:])
