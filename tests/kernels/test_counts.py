"""`make counts` follows the machine code as the emulator follows the source, and hides no warp's work."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from click.testing import CliRunner
from counts import __main__ as command
from counts.step import Count, Token, count_token, total

from kogc.api.loader import Options, open_engine
from kogc.compiler.model import resolve
from kogc.compiler.pipeline import generate
from kogc.target import load_target
from kogc.toolchain import compile_into
from tests.support.engines import emulated, planting
from tests.support.paths import CASES

POSITION, TURNS = 3, 200
BUSY_WARP = f"if (b.warp() == 5) KOG_ROLLED for (int i = 0; i < {TURNS}; ++i) store_flag(&b.reserved().stop, 0); {{}}"


@emulated
@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize("case", ["llama", pytest.param("gpt_oss", marks=pytest.mark.full)])
def test_barriers_are_those_of_the_emulator_s_busiest_block_and_the_slowest_warp_counts(case, target, tmp_path):
    model, chip = resolve(CASES / case), load_target(target, 5)
    with open_engine(model, Options(target, blocks=5, emulate=True, traced=True))[0] as engine:
        engine.logits([1] * (POSITION + 1))
        barriers = engine._backend.records()["barriers"][0, :, -1].max(axis=0).tolist()
    with planting({"phase-start": BUSY_WARP}):
        source, manifest = generate(model, chip, model.stored_formats(model.open_weights()))
    (tmp_path / manifest.source).write_bytes(source)
    compile_into(tmp_path, source, chip)
    token = count_token(tmp_path, manifest, POSITION)

    assert [phase.barriers for phase in token.phases] == barriers
    hidden = total(token.phases).instructions - token.first_warp.instructions
    assert hidden >= TURNS * (len(barriers) - 1)
    assert all(phase.loads > 0 for phase in token.phases)


def test_a_count_that_grows_fails_until_its_limit_is_raised(tmp_path, monkeypatch):
    token = Token([Count(70, 2, 3, 500), Count(30, 1, 1, 100)], Count(), 1000, 0.1)
    monkeypatch.setattr(command, "counted", lambda kernel: (token, ["wo", "wo"], 0.6))
    monkeypatch.setattr(command, "ProcessPoolExecutor", ThreadPoolExecutor)
    (path := tmp_path / "limits.yaml").write_text("m on h200: {instructions: 99, barriers: 4, loads: 4}")

    def run(*options):
        return CliRunner().invoke(command.main, ["--limits", str(path), *options])

    grown = run()
    assert (grown.exit_code, grown.output.count("grew")) == (1, 1)
    assert "m on h200: instructions grew from 99 to 100" in grown.output
    assert (run("--update").exit_code, run().exit_code) == (0, 0)
    assert yaml.safe_load(path.read_text()) == {"m on h200": {"instructions": 100, "barriers": 3, "loads": 4}}
