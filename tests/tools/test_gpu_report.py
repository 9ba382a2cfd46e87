"""`kogc gpu-report`, rehearsed on the stand-in drivers."""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

if not all(map(importlib.util.find_spec, ("cuda", "hip"))):
    pytest.skip("the vendors' bindings are for x86-64 Linux", allow_module_level=True)

from machine_code import cuda_tool, gcn

import kogc
from kogc.api.devices import vendors_present
from kogc.runtime.card import Card
from kogc.target import load_target
from kogc.tools.gpu_report import jobs, probe, visit
from kogc.tools.gpu_report.plan import Plan
from kogc.tools.gpu_report.report import Report
from tests.support.accuracy import TOLERANCES, assert_close, golden
from tests.support.machine_rules import loader_waits
from tests.support.paths import CASES, ROOT

TARGETS = {"nvidia": "h100", "amd": "mi300x"}


@pytest.mark.parametrize("vendor", [pytest.param("nvidia", marks=pytest.mark.full), "amd"])
def test_a_rehearsal_without_ziglang_fills_every_section(vendor, tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.rehearsal", vendor, tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=environment, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    facts = json.loads((tmp_path / "report" / "report.json").read_text())
    done = {name: [row["name"] for row in rows if row["status"] == "ok"] for name, rows in facts["sections"].items()}
    assert list(done) == ["doctor", "checkpoints", "bandwidth", "latencies", "tuning", "models", "prompts"]
    assert f"tests, {TARGETS[vendor]} instructions" in done["doctor"]
    assert [len(rows) for rows in done.values()][1:] == [1, 2, 6, 2, 4, 1]
    assert "shared, tp 2" in done["models"] and facts["complete"]
    chip = load_target(tmp_path / "report" / "hardware.yaml")
    assert chip.costs.read_gb_s == pytest.approx(max(row["gb_s"] for row in facts["sections"]["bandwidth"]), rel=0.001)
    assert {"memory_us", "load_us", "handoff_us", "link_us", "warp_instructions_per_us"} < facts["hardware"][
        "costs"
    ].keys()
    page = (tmp_path / "report" / "report.md").read_text()
    assert "**emulated**" in page and "measured" not in page
    assert json.loads((tmp_path / "report" / "trace.json").read_text())["traceEvents"]


def visiting(name, folder, monkeypatch, plan):
    target = load_target(name)
    card = Card(target.vendor, 0, "a <card> | of ours", target.arch, target.blocks, 0, 0, True, "", frozenset())
    monkeypatch.setattr(visit, "find_gpus", lambda: (card, target, 1))
    return visit.Visit(folder / "report", folder, plan)


class Chip:
    """A probe's readings on a chip with known constants."""

    def __init__(self, target, flight, plan):
        self.rate = min(132 * flight / 0.8 / 1e3, 3000)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def stream(self):
        return self.rate

    def rounds(self, kind, loaded, words=0):
        if kind == probe.Kind.LONE_LOAD:
            return self.rounds(probe.Kind.LOAD, loaded) + 8 * (words - 132) / 90e3
        times = {probe.Kind.BARRIER: (0, 0), probe.Kind.LOAD: (0.2, 0.3), probe.Kind.HANDOFF: (0.7, 1.9)}
        return 0.05 + times[kind][loaded] + 8 * max(words - 132, 0) * 132 / 4000e3


def test_the_constants_of_a_known_chip_are_recovered_and_failures_cost_only_their_job(tmp_path, monkeypatch):
    def timing(model, options, plan, trace_file=None):
        flight = load_target(options.target).flight_bytes
        if model == "laneformer-2b":
            os.kill(os.getpid(), signal.SIGKILL)
        logits = golden(CASES / "llama")[1] * (2 if flight == 98304 else 1)  # the fastest is wrong
        return visit.models.Timing(
            {49152: 900, 65536: 950, 98304: 10}.get(flight, 1000), 10**9, logits, "", 2 * options.traced
        )

    monkeypatch.setattr(probe, "opened", Chip)
    monkeypatch.setattr(visit.Visit, "builds", lambda self: [])
    findings = (visit.doctor.Finding("tests", "first", "ok", str(1 / each)) for each in (1, 0))
    monkeypatch.setattr(visit.doctor, "examine", lambda: findings)
    monkeypatch.setattr(visit.models, "time_model", timing)
    monkeypatch.setattr(visit.models, "reference_logits", lambda *_: golden(CASES / "llama")[1])
    facts = dict.fromkeys(["predicted_tokens_per_s", "predicted_first_token_s"], (1.0, 2.0))
    monkeypatch.setattr(visit.models, "predict", lambda *_: facts)
    monkeypatch.setattr(visit.models, "time_prompt", lambda *_: 250_000.0)
    monkeypatch.setattr(visit.models, "time_torch", lambda *_: {"us": 2000.0, "version": "2"})
    report = visiting("h100", tmp_path, monkeypatch, Plan(seconds=3600)).run()

    chip, shipped = load_target(report.hardware), load_target("h100")
    costs = {"read_gb_s": 3000, "memory_us": 0.8, "sync_us": 0.05, "poll_gb_s": 4000}
    costs |= {"load_us": (0.2, 0.3), "handoff_us": (0.7, 1.9), "block_poll_gb_s": 90}
    costs |= {"warp_instructions_per_us": 300, "phase_us": 0.4, "step_us": 0.04}
    assert chip == replace(shipped, flight_bytes=49152, costs=replace(shipped.costs, **costs))
    assert report.failures == ["doctor: kogc doctor", "tuning: flight_bytes: 98304", "models: laneformer-2b, tp 1"]
    page = (report.folder / "report.md").read_text()
    assert "A speed means nothing" in page and "ZeroDivisionError" in page and r"a \<card> \| of ours" in page
    assert "| tests, first | ok |" in page
    assert "| llama-3.2-1b with hardware.yaml | ok | 900 |" in page
    assert "| 8,000 tokens of qwen3-8b | ok | 250,000 | 32,000 |" in page


def test_a_job_that_hangs_is_stopped_with_its_children(tmp_path):
    def hang():
        (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600)

    with pytest.raises(jobs.JobFailed, match="still running"):
        jobs.run(hang, time.monotonic() + 3)
    status = Path("/proc", (tmp_path / "pid").read_text(), "status")
    for _ in range(600):
        try:
            if "zombie" in status.read_text():
                return
        except OSError:
            return
        time.sleep(0.1)
    pytest.fail("the child lives on")


def test_an_earlier_report_is_kept(tmp_path):
    Report(tmp_path, "card", load_target("h100"), "measured").add("models", "one", us=5.0)
    with pytest.raises(kogc.KogcError, match="will not be overwritten"):
        Report(tmp_path, "card", load_target("h100"), "measured")
    page = (tmp_path / "report.md").read_text()
    assert "| one | ok | 5 |" in page and "has not reached its end" in page


@pytest.mark.skipif(bool(vendors_present()), reason="this machine has a GPU's driver")
def test_make_installs_nothing_where_python_will_do_and_says_that_there_is_no_gpu(tmp_path):
    settings = f"VENV={tmp_path / 'venv'}", f"PYTHON={sys.executable}", f"REPORT=--out {tmp_path / 'report'}"
    result = subprocess.run(["make", "gpu-report", *settings], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode and "no NVIDIA or AMD driver" in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_python_that_lacks_a_dependency_is_found_out_at_once():
    script = "import sys; sys.modules['lark'] = None; import kogc.tools.gpu_report.visit"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode and "lark" in result.stderr


@pytest.mark.full
@pytest.mark.parametrize("name", ["h100", "h200", "mi300x"])
def test_all_that_the_real_plan_needs_builds(name, tmp_path, monkeypatch):
    planned = visiting(name, tmp_path, monkeypatch, Plan())
    for build in planned.builds() if name != "h200" else ():
        build()
    for flight in planned.flights:
        program = probe.build(planned.target, flight)
        if name == "mi300x":
            assembly = program.binary.with_suffix(".s").read_text()
            assert re.findall(r"\.private_segment_fixed_size: +(\d+)", assembly) == ["0"]
            assert set(loader_waits(gcn(assembly))) == {flight // 4096 - 1}
        else:
            assert "STACK:0 " in cuda_tool("cuobjdump", "-res-usage", program.binary)


@pytest.mark.full
@pytest.mark.parametrize("name", TARGETS.values())
def test_every_value_in_the_sweep_gives_right_logits(name, tmp_path, monkeypatch):
    tokens, expected = golden(CASES / "llama")
    for options in visiting(name, tmp_path, monkeypatch, Plan()).variants.values():
        with kogc.load(CASES / "llama", target=options.target, blocks=4, emulate=True) as engine:
            assert_close(engine.logits(tokens[:70]), expected[:70], TOLERANCES["gpu"])
