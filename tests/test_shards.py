"""`--shard` and `--resume`, on a project of their own."""

from pathlib import Path

import pytest

TESTS = """
import pathlib, pytest

@pytest.mark.parametrize("n", range(12))
def test_each(n):
    with open("ran", "a") as file:
        file.write(f"{n}\\n")
    if n == 3 and pathlib.Path("interrupt").exists():
        raise KeyboardInterrupt
    assert n != 7 or not pathlib.Path("fail").exists()
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """Gives the exit status, and the tests that ran."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr("importlib.metadata.distributions", list)
    pytester.makepyprojecttoml("[tool.pytest.ini_options]")
    (pytester.mkdir("tests") / "test_twelve.py").write_text(TESTS)

    def run(*options):
        Path("ran").write_text("")
        status = pytester.runpytest_inprocess("-p", "tests.support.shards", *options, no_reraise_ctrlc=True).ret
        return status, sorted(map(int, Path("ran").read_text().split()))

    return run


def test_shards_share_out_every_test_once(run):
    shards = [run(f"--shard={i}/3")[1] for i in (1, 2, 3)]
    assert all(shards)
    assert sorted(n for shard in shards for n in shard) == list(range(12))
    assert run("--shard=0/3") == (pytest.ExitCode.USAGE_ERROR, [])


def test_only_what_passed_for_these_files_is_left_out(run):
    Path("interrupt").touch(), Path("fail").touch()
    assert run("--resume") == (pytest.ExitCode.INTERRUPTED, [0, 1, 2, 3])
    Path("interrupt").unlink()
    assert run("--resume") == (1, list(range(3, 12)))
    assert run("--resume") == (1, [7])
    Path("fail").unlink()
    assert run("--resume") == (0, [7])
    assert run("--resume") == (0, [])

    Path("fail").touch()
    assert run() == (1, list(range(12)))
    assert run("--resume") == (1, [7])  # its last outcome counts
    Path("tests", "data").write_text("new")
    assert run("--resume") == (1, list(range(12)))
