import os
from pathlib import Path

import pytest
from huggingface_hub import constants


def pytest_addoption(parser):
    parser.addoption("--checkpoints", type=Path, help="A folder of more checkpoints, each with a golden.npz.")
    parser.addoption("--full", action="store_true", help="Also run what is too slow for CI, or downloads a model.")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One compile cache for the whole run, which its workers share. No test may reach the hub."""
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KOGC_CACHE_DIR", os.environ.get("KOGC_TEST_CACHE_DIR", str(cache)))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):  # so that `auto` is the CPU on any machine
            patch.setenv(variable, "-1")
        yield
