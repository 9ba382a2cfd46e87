"""The `compile` folders that kogc 0.1.0 wrote, and edits to today's."""

import tarfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kogc.abi.manifest import FILE, Manifest
from tests.support.paths import CASES, STORED


class Settings(NamedTuple):
    case: str
    target: str
    blocks: int
    tp: int = 1
    context: int | None = None

    @property
    def weights(self) -> Path:
        return CASES / self.case


FORMAT_1 = {
    "llama-cpu": Settings("llama", "cpu", 2),
    "qwen3-cpu-own-spec": Settings("qwen3", "cpu", 2),
    "kimi-cpu-tp2": Settings("kimi", "cpu", 1, tp=2),
    "qwen3_next-cpu": Settings("qwen3_next", "cpu", 3, context=100),
    "llama-h100-tp2": Settings("llama", str(STORED / "hardware-1-nvidia.yaml"), 2, tp=2),
    "gpt_oss-h100": Settings("gpt_oss", "h100", 2),
    "qwen3_next-mi300x": Settings("qwen3_next", "mi300x", 2),
    "qwen3_moe-mi300x": Settings("qwen3_moe", "mi300x", 2),
}


def unpack(name: str, into: Path) -> Path:
    (folder := into / name).mkdir(parents=True)
    with tarfile.open(STORED / "format-1.tar.xz") as archive:
        for member in archive:
            if member.isfile() and Path(member.name).parent.name == name:
                (folder / Path(member.name).name).write_bytes(archive.extractfile(member).read())
    return folder


def files_of(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def rewrite_manifest(folder: Path, **changes: object) -> None:
    """As if kogc had written it so: its checksum agrees."""
    (folder / FILE).write_text(replace(Manifest.read(folder), **changes).text())
