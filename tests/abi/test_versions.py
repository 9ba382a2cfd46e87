"""What a stored binary relies on cannot change unless its version does, which makes older folders be rebuilt."""

import ctypes
import hashlib
import json
import re
import typing
from dataclasses import fields, replace
from itertools import product

import numpy as np

from kogc.abi import manifest, segments
from kogc.abi import structs as abi
from kogc.abi.layout import Layout
from kogc.abi.manifest import Manifest
from kogc.compiler.model import resolve
from kogc.compiler.pipeline import generate
from kogc.formats import FORMATS
from kogc.runtime.cpu import HostMemory
from kogc.runtime.pack import pack
from kogc.target import Target
from tests.support.paths import ROOT
from tests.support.stored_folders import FORMAT_1, unpack

PACKED_BY = ("weights", "tables", "partitions")


def assert_version(name, facts, what):
    found, (number, recorded) = hashlib.sha256(repr(facts).encode()).hexdigest()[:8], getattr(manifest, name).split(".")
    assert found == recorded, (
        f"{what} changed, so stored binaries must not run any more. If so meant, write this in kogc/abi/manifest.py, "
        f'and then run `kogc regen`:\n{name} = "{int(number) + 1}.{found}"'
    )


def layout_of(value):
    if isinstance(value, type) and issubclass(value, ctypes.Structure):
        value = np.dtype(value)
    return (value.descr, value.itemsize) if isinstance(value, np.dtype) else value if type(value) is int else None


def declarations(path, pattern):
    text = re.sub(r"//.*", "", (ROOT / path).read_text())
    found = re.findall(pattern, text, re.DOTALL | re.MULTILINE)
    assert found, f"{path} has no {pattern}"
    return [" ".join(re.sub(r"^ *KOG_DEVICE .*", "", each, flags=re.MULTILINE).split()) for each in found]


def schema_of(kind):
    if arguments := typing.get_args(kind):
        return [schema_of(each) for each in arguments if each is not ...]
    hints = typing.get_type_hints(kind) if isinstance(kind, type) else {}
    return {name: schema_of(hint) for name, hint in hints.items()} or getattr(kind, "__name__", str(kind))


def test_the_abi_has_its_version():
    host = {name: layout_of(value) for name, value in sorted(vars(abi).items())}
    facts = [
        {name: layout for name, layout in host.items() if layout is not None},
        declarations("templates/abi.h", r"^struct \w+ \{.*?^\};"),
        declarations("targets/cpu/entry.h", r"^KOG_EXPORT [^{]*"),
        declarations("templates/gpu/entry.h", r"void kog_decode[^{]*"),
        declarations("templates/gpu/prompt/entry.h", r"void kog_prompt[^{]*"),
        schema_of(Manifest),
    ]
    assert_version("ABI", facts, "A struct or an entry that host and kernel share, or a field of the manifest,")


def in_todays_words(text):
    for old, new in (
        ("deals", "partitions"),
        ("deal", "partition"),
        ("strands", "substreams"),
        ("step", "k_tile"),
        ("step_columns", "k_tile_columns"),
    ):
        text = text.replace(f'"{old}":', f'"{new}":')
    return text


def streamed_today(stored):
    """Each product gets two phases, of which the first signals its route if that is new."""
    old, programs = stored["products"], []
    routes = [2 * i for i, each in enumerate(old) if each["routes"] > (old[i - 1]["routes"] if i else 0)]
    for tokens in (1, 3):
        fetches = [
            {"phase": 2 * i + 1, "picks": each["picks"], "slots": 4 * bool(each["experts"])}
            | {"by_expert": tokens > 1 and bool(each["experts"]) and each["layout"]["slots"] == 1}
            for i, each in enumerate(old)
        ]
        sizes = {"tokens": tokens, "prompt_phases": 2 * stored["prompt_products"], "phases": 2 * len(old) + 1}
        programs.append(sizes | {"routes": routes, "fetches": fetches})
    return {"products": [{key: each[key] for key in manifest.Product._fields} for each in old], "programs": programs}


def packed_for_a_stored_schedule(name, tmp_path):
    """The schedule is an old folder's, so that only a change to the packer shows, and none to tuning."""
    model = resolve(folder := unpack(name, tmp_path), FORMAT_1[name].weights)
    stored, today = (
        json.loads(in_todays_words((folder / manifest.FILE).read_text())),
        generate(model, model.folder.target_to_build(), {})[1],
    )
    data = json.loads(today.text()) | {key: stored[key] for key in PACKED_BY} | streamed_today(stored)
    tuning = {field.name for field in fields(Target)} & stored["target"].keys() - {"costs"}
    built = Manifest.decoded(data | {"target": data["target"] | {key: stored["target"][key] for key in tuning}})
    size = segments.map_streams(built.target, built.streamed).bytes
    built, memory = replace(built, sizes=built.sizes._replace(streams=size)), HostMemory()
    streams, tables = [memory.zeros(size) for _ in range(built.tp)], memory.zeros(stored["sizes"]["tables"])
    pack(built, model.open_weights(), [(memory, each) for each in streams], [(memory, tables)], lambda *_: None)
    return [hashlib.sha256(memory.arrays[address]).hexdigest() for address in (*streams, tables)]


def packed_tiles(name, substreams, quarters_together):
    """21 rows leave a last tile that is not full, and 640 columns a last panel."""
    scaled = FORMATS[name].block[1] if FORMATS[name].scale_bytes else 0
    layout = Layout(name, 640, 640, 256, 128, 4 if substreams > 1 else 16, 16, substreams, quarters_together, scaled)
    codes, scales = (
        np.frombuffer(hashlib.shake_128().digest(2 * 21 * width), np.uint8).reshape(2, 21, width)
        for width in (layout.code_bytes(640), layout.scale_bytes(640))
    )
    layout.pack(codes, scales, out := np.zeros((2, substreams, layout.substream_bytes(21)), np.uint8))
    return hashlib.sha256(out).hexdigest()


def test_the_packing_has_its_version(tmp_path):
    folders = ("kimi-cpu-tp2", "llama-h100-tp2", "gpt_oss-h100", "qwen3_moe-mi300x")
    facts = [packed_for_a_stored_schedule(name, tmp_path) for name in folders]
    facts += [packed_tiles(name, *way) for name, way in product(FORMATS, [(4, False), (1, False), (1, True)])]
    assert_version("PACKING", facts, "Where the packer puts a weight's bytes")
