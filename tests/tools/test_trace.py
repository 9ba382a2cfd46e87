"""`kogc bench --trace`. Tests check the order of events, and never how long they take."""

import json
import re
import sys
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from kogc.abi.structs import RECORD
from kogc.api.loader import Options, open_engine
from kogc.compiler.kernels import compile_cached
from kogc.compiler.model import resolve
from kogc.compiler.pipeline import generate
from kogc.target import load_target
from kogc.tools import trace
from tests.support.accuracy import golden
from tests.support.engines import changed_target, emulated, schedule_of
from tests.support.inputs import cli, cli_refusal
from tests.support.machine_rules import assert_amd_rules, assert_nvidia_rules
from tests.support.paths import CASES

LLAMA = CASES / "llama"
CPU = ("--target", "cpu", "--blocks", 2)


def tracks(path):
    """Each (rank, block)'s slices, once it is clear that they are named, in order and apart."""
    events, found = json.loads(path.read_text())["traceEvents"], defaultdict(list)
    names = {(event["pid"], event.get("tid")): event["args"]["name"] for event in events if event["ph"] == "M"}
    assert len({tid for _, tid in names if tid}) == sum(bool(tid) for _, tid in names)
    for event in (event for event in events if event["ph"] == "X"):
        owners = names[event["pid"], None], names[event["pid"], event["tid"]]
        found[tuple(int(re.search(r"\d+", name)[0]) for name in owners)].append(event)
        waited = event["args"]["handoffs_us"] + event["args"].get("weights_us", 0)
        assert event["ts"] >= 0
        assert 0 <= waited <= event["dur"] + 0.002
    for slices in found.values():
        assert all(one["ts"] + one["dur"] <= other["ts"] for one, other in pairwise(slices))
    return found


def check_traced_run(path, target, tp, tokens, model=LLAMA, blocks=2):
    options = ["--target", target, "--blocks", blocks, "--tp", tp, *["--emulate"] * (target != "cpu")]
    options += ["--prompt-tokens", 2, "--tokens", tokens, "--runs", 1]
    result = cli("bench", model, *options, "--trace", path, "--json")
    assert result.exit_code == 0, result.stderr
    report, found, positions = json.loads(result.stdout), tracks(path), range(2, 2 + tokens)[-3:]
    method = "measured" if target == "cpu" else "emulated"
    assert (report["traced"], report["method"], report["trace"]["tokens"]) == (True, method, len(positions))
    assert path.read_text().count(method) == tp
    assert report["trace"]["slices"] == sum(map(len, found.values()))
    assert list(found) == [(rank, block) for rank in range(tp) for block in range(blocks)]
    phases = schedule_of(model, target, blocks, tp=tp).decode.phases
    for (_, block), slices in found.items():
        own = [phase.title for phase in phases if any(task.block == block for task in phase.partition.tasks)]
        assert [(each["args"]["position"], each["name"]) for each in slices] == [(p, n) for p in positions for n in own]
    barriers = [[each for each in slices if each["name"] == "choose"] for slices in found.values()]
    for arrivals in zip(*barriers, strict=True):  # no block leaves before all have come
        assert max(each["ts"] for each in arrivals) <= min(each["ts"] + each["dur"] for each in arrivals) + 0.002
    return report["trace"]["kinds"]


@pytest.mark.parametrize("tokens", [1, 7])
def test_a_cpu_trace_follows_the_schedule(tokens, tmp_path):
    kinds = check_traced_run(tmp_path / "trace.json", "cpu", 1, tokens)
    assert {"attention", "gate, up", "choose"} <= {row["kind"] for row in kinds}


@emulated
@pytest.mark.parametrize(("target", "tp"), [("h100", 2), ("mi300x", 1)])
def test_an_emulated_trace_follows_the_schedule(target, tp, tmp_path):
    kinds = {row["kind"]: row for row in check_traced_run(tmp_path / "trace.json", target, tp, 3)}
    assert kinds["down"]["handoffs_us"] > 0
    assert kinds["down"]["weights_us"] > 0
    assert kinds["attention"]["weights_us"] == kinds["position"]["handoffs_us"] == 0


@emulated
@pytest.mark.full
@pytest.mark.parametrize("target", ["cpu", "h100", "mi300x"])
@pytest.mark.parametrize(("case", "tp"), [("gpt_oss", 2), ("deepseek_v4", 1), ("laneformer", 8)])
def test_other_families_and_idle_blocks(case, tp, target, tmp_path):
    check_traced_run(tmp_path / "trace.json", target, tp, 3, CASES / case, blocks=5)


@pytest.mark.parametrize(
    "target", ["cpu", *(pytest.param(name, marks=[emulated, pytest.mark.full]) for name in ("h100", "mi300x"))]
)
def test_tracing_changes_no_result(target):
    def logits(traced):
        with open_engine(resolve(LLAMA), Options(target, None, target != "cpu", 2, traced))[0] as engine:
            return engine.logits(golden(LLAMA)[0][:9])

    assert np.array_equal(logits(True), logits(False))


@pytest.mark.parametrize("target", ["cpu", "h100", "mi300x"])
def test_an_ordinary_kernel_has_no_tracing(target):
    model, chip = resolve(LLAMA), load_target(target, 2)
    plain, traced = (generate(model, replace(chip, traced=on), {})[0].decode() for on in (False, True))
    assert not re.search(r"(?i)\btrace|_trace|timestamp|stopwatch|record_phase", plain)
    assert "record_phase(b)" in traced
    remaining = iter(traced.splitlines())
    assert all(line in remaining for line in plain.partition("\n\n")[2].splitlines())  # it only adds lines
    for wait in (r"sync\w*\(", r"any_lane\(", r"relax\("):
        assert len(re.findall(wait, traced)) == len(re.findall(wait, plain))


def test_the_text_says_that_the_speed_is_a_traced_kernels(tmp_path):
    (kept := tmp_path / "kept.json").write_text("old")
    text = cli("bench", LLAMA, *CPU, "--tokens", 4, "--runs", 1, "--trace", kept).stdout
    assert "with tracing on" in text.splitlines()[0]
    assert re.search(r"^all +[\d.,]+ +100% +\d+%$", text, re.MULTILINE)
    assert tracks(kept)
    assert sorted(tmp_path.iterdir()) == [kept]


def test_refusals_leave_the_file_alone(tmp_path):
    (old := tmp_path / "old.json").write_text("old")
    for path, cause in ((tmp_path / "missing" / "trace.json", "No such file"), (tmp_path, "is not a regular file")):
        assert cause in cli_refusal("bench", LLAMA, "--target", "no-chip", "--trace", path)
    assert "do not fit" in cli_refusal("bench", LLAMA, *CPU, "--prompt-tokens", 250, "--trace", old)
    assert cli("compile", LLAMA, *CPU, "-o", folder := tmp_path / "built").exit_code == 0
    assert "is a `compile` folder" in cli_refusal("bench", folder, "--checkpoint", LLAMA, "--trace", old)
    assert old.read_text() == "old"
    assert sorted(tmp_path.iterdir()) == [folder, old]
    assert "`traced`" in cli_refusal("bench", LLAMA, "--target", changed_target(tmp_path, "cpu", traced=1))


def made_up(clocks, blocks=8):
    """Ranks that keep perfect step, 1 us a phase, each by a clock of its own. Odd blocks have no task in phase 0."""
    records = np.zeros((len(clocks), blocks, 4, 3), RECORD)
    records["end"] = np.array(clocks)[:, None, None, None] + 1000 * np.arange(12).reshape(4, 3)
    records["handoffs"], records["barriers"] = 250, 1
    records["barriers"][:, 1::2, :, 0] = 0
    phases, target = ("layer 0: up", "layer 1: up", "choose"), load_target("h100", blocks, len(clocks))
    return trace.Trace.of(records, target, phases, False, 9)


def test_gpus_clocks_are_aligned_at_the_grid_barrier():
    found = made_up([1_790_000_000_123_456_789, 17, 2**32 - 5000])
    assert (found.start == 1000 * np.arange(9).reshape(3, 3)).all()
    assert found.kinds()[0] == {"kind": "up", "us": 2, "handoffs_us": 0.5, "weights_us": 0}


@pytest.mark.parametrize(("most", "shown"), [(120, (3, 8, 120)), (119, (2, 8, 80)), (39, (1, 4, 24)), (1, (1, 1, 6))])
def test_a_large_trace_loses_tokens_and_then_blocks(most, shown, tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "MOST_SLICES", most)
    assert made_up([0, 0]).write(tmp_path / "trace.json") == shown
    found = tracks(tmp_path / "trace.json")
    assert (len(found), sum(map(len, found.values()))) == (2 * shown[1], shown[2])
    assert {slices[-1]["args"]["position"] for slices in found.values()} == {9}


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")
@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_a_traced_kernel_keeps_the_machine_codes_rules(target):
    built = compile_cached(resolve("llama-3.2-1b", weights=False), replace(load_target(target), traced=True), None)
    (assert_nvidia_rules if target == "h100" else assert_amd_rules)(*built)
