"""Hardware YAMLs."""

import pytest
import yaml

import kogc
from kogc.target import load_target, shipped_targets
from tests.support.engines import changed_target
from tests.support.inputs import write


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("cpu", "quantised_columns", 32, "must be 64"),
        ("cpu", "warp_lanes", 2, "must be 1"),
        ("cpu", "consumer_warps", 3, "must be 1"),
        ("cpu", "producer_warps", 1, "must be left out"),
        ("h200", "producer_warps", 2, "must be 1"),
        ("h100", "consumer_warps", 6, "must be a power of two"),
        ("h100", "consumer_warps", 32, "and `producer_warps` must add up to at most 32"),
        ("mi300x", "consumer_warps", 16, "and `producer_warps` must add up to at most 16"),
        ("h100", "quarters_together", 1, "must be 4"),
        ("a100", "arch", "sm_75", "must be sm_80 or later"),
        ("mi355x", "warp_lanes", 32, "must be 64"),
        ("mi300x", "piece_bytes", 512, "must be 1024"),
    ],
)
def test_what_the_headers_fix_cannot_be_tuned(tmp_path, name, key, value, message):
    with pytest.raises(kogc.KogcError, match=rf"changed.yaml:\d+:\d+: `{key}` {message}"):
        load_target(changed_target(tmp_path, name, **{key: value}))


def test_a_vendor_cannot_take_another_vendors_layout(tmp_path):
    with pytest.raises(kogc.KogcError, match="the headers for `vendor: amd`"):
        load_target(changed_target(tmp_path, "h100", vendor="amd"))


@pytest.mark.parametrize("name", ["h100", "mi300x"])
def test_a_gpu_needs_its_producer_warps(tmp_path, name):
    values = yaml.safe_load(shipped_targets()[name].read_text())
    del values["producer_warps"]
    with pytest.raises(kogc.KogcError, match="producer_warps"):
        load_target(write(tmp_path / "mine.yaml", yaml.safe_dump(values)))
