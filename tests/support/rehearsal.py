"""`kogc gpu-report` at small sizes, on a stand-in driver with two GPUs.

It runs as in a bare checkout. NVIDIA's has no clang at all, and AMD's finds one only where ROCm keeps it.
Run: python -m tests.support.rehearsal VENDOR FOLDER
"""

import shlex
import shutil
import sys
from pathlib import Path

from kogc.cli import main
from kogc.toolchain import process
from kogc.tools import doctor
from kogc.tools.gpu_report.plan import Plan
from tests.support import stand_ins
from tests.support.paths import CASES

vendor, folder = sys.argv[1], Path(sys.argv[2])
driver = stand_ins.install(vendor, folder, count=2, units=2)
if vendor == "amd":
    (tools := folder / vendor / "llvm" / "bin").mkdir(parents=True)
    for tool in ("clang", "ld.lld"):
        (tools / tool).write_text(f'#!/bin/sh\nexec {shlex.join(process.llvm(tool))} "$@"\n')
        (tools / tool).chmod(0o755)
sys.modules["ziglang"] = None
which = shutil.which
shutil.which = lambda name, path=None: None if name in ("clang", "python3") and not path else which(name, path=path)
doctor.POSITIONS, doctor._model = 6, lambda target: ("skipped", "test_loaders.py runs this")

(small := folder / "small.yaml").write_text(
    "extends: llama-3.2-1b\nparams: {layers: 1, vocab: 64, hidden: 64, ffn: 64, kv: 2, group: 1}\n"
)
(shared := folder / "shared.yaml").write_text("extends: small.yaml\ntp: 8\n")
plan = Plan(
    method="emulated",
    seconds=3600,
    positions=6,
    flights=(8192,),
    buffer_bytes=1 << 17,
    streamed_bytes=1 << 19,
    rounds=4,
    swept=small,
    sweep=(("flight_bytes", 0.5),),
    checked_tokens=3,
    dense=small,
    others=(shared,),
    prompt_tokens=2,
    tokens=3,
    runs=1,
    reader=CASES / "llama",
    read_tokens=30,
)
shutil.copytree(CASES / "llama", folder / "cases" / "llama")
main(["gpu-report", "--out", str(folder / "report"), "--checkpoints", str(folder / "cases")], obj=plan)
