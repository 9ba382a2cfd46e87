"""A pytest plugin: `--full`, `--shard` and `--resume`.

Every run notes what passed, under a hash of the project's files and of what else could change a result.
"""

import hashlib
import importlib.metadata
import os
import re
import sys
import zlib
from pathlib import Path

import pytest

# Not the whole checkout, where a log of this very run may be growing.
_PROJECT = "benchmarks docs generated ir kogc model_specs targets templates tests *.md *.toml Makefile"
_VARIABLES = ("CXX", "KOGC_NO_AVX512", "KOGC_TEST_SCALE")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="Also run what is too slow for CI, or downloads a model.")
    parser.addoption("--shard", default="1/1", metavar="I/N", help="Run only the I-th of N parts of the tests.")
    parser.addoption("--resume", action="store_true", help="Leave out what has passed for exactly these files.")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")
    match = re.fullmatch(r"(\d+)/(\d+)", config.getoption("--shard"))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise pytest.UsageError("--shard takes I/N, such as 2/4")
    config.pluginmanager.register(Selection(config, int(match[1]) - 1, int(match[2])))


def tree_digest(config) -> str:
    roots = [path for pattern in _PROJECT.split() for path in sorted(config.rootpath.glob(pattern))]
    if checkpoints := config.getoption("--checkpoints", None):
        roots.append(checkpoints)
    packages = sorted(f"{each.name} {each.version}" for each in importlib.metadata.distributions())
    digest = hashlib.sha256(repr([sys.version, packages, *map(os.environ.get, _VARIABLES)]).encode())
    for root in roots:
        for path in (root, *sorted(root.rglob("*"))):
            if path.is_file() and "__pycache__" not in path.parts:
                with path.open("rb") as file:
                    digest.update(bytes(path.relative_to(root.parent)) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


class Selection:
    def __init__(self, config, shard: int, shards: int) -> None:
        self.config, self.shard, self.shards = config, shard, shards
        self.ledger: Path | None = None  # a line for each outcome; only the controller writes it
        self.stages: dict[str, set[str]] = {}  # those that each test has passed
        self.passed: set[str] = set(getattr(config, "workerinput", {}).get("passed", ()))
        if hasattr(config, "cache") and not hasattr(config, "workerinput") and not config.getoption("collectonly"):
            self.ledger = config.cache.mkdir("outcomes") / tree_digest(config)
            if config.getoption("--resume") and self.ledger.exists():
                last = dict(line.rpartition(" ")[::2] for line in self.ledger.read_text().splitlines())
                self.passed = {test for test, outcome in last.items() if outcome == "passed"}

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        """Workers must all collect the same tests, so they do not read the ledger for themselves."""
        node.workerinput["passed"] = sorted(self.passed)

    def pytest_report_header(self):
        return f"resuming: {len(self.passed)} tests have passed for these files" if self.passed else []

    def pytest_collection_modifyitems(self, items):
        def is_wanted(item):
            return (
                (self.config.getoption("--full") or not item.get_closest_marker("full"))
                and zlib.crc32(item.nodeid.encode()) % self.shards == self.shard
                and item.nodeid not in self.passed
            )

        self.config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
        items[:] = filter(is_wanted, items)

    def pytest_runtest_logreport(self, report):
        seen = self.stages.setdefault(report.nodeid, set())
        seen.update([report.when] * report.passed)
        if self.ledger and (report.failed or report.when == "teardown"):
            with self.ledger.open("a") as file:
                print(report.nodeid, "passed" if seen == {"setup", "call", "teardown"} else "due", file=file)

    def pytest_sessionfinish(self, session):
        if self.passed and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK
