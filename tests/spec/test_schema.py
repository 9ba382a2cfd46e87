"""ir/spec.schema.json, which editors read, against the loader."""

import pytest
from jsonschema import Draft7Validator

import kogc
from kogc.base import limits
from kogc.spec import spec as model
from tests.support.inputs import write
from tests.support.paths import ROOT
from tests.support.schema import SCHEMA, faults


def test_it_describes_the_loaders_keys():
    Draft7Validator.check_schema(SCHEMA)
    keys = SCHEMA["properties"]
    assert set(keys) == set(model._KEYS)
    assert all(key["description"] for key in keys.values())
    assert (keys["kogc"]["const"], keys["tp"]["maximum"]) == (model.FORMAT, limits.RANKS)
    assert set(keys["params"]["propertyNames"]["not"]["enum"]) == model._BUILT_IN


@pytest.mark.parametrize(
    "path", [*model.shipped_specs().values(), *sorted((ROOT / "ir").glob("*.yaml"))], ids=lambda path: path.stem
)
def test_shipped_specs_are_valid(path):
    assert faults(path.read_text()) == []


@pytest.mark.parametrize("kind", ["cache [context, dim]", "ring(0) [taps, dim]", "array(-inf) [dim]"])
def test_kinds_of_state(kind):
    assert faults(f"state:\n  A, B: {kind}") == []


@pytest.mark.parametrize(
    "text",
    [
        "weight: {}",
        "kogc: 2",
        "tp: 0",
        "tp: two",
        "params: [hidden]",
        "params: {2x: 1}",
        "params: {pos: 1}",
        "params: {a: [1]}",
        "shard: [[[kv]]]",
        "weights: {w: no.shape}",
        "weights: {a.: {w x: 'w [dim]'}}",
        "state: {K: 'list [dim]'}",
        "decode: [x]",
    ],
)
def test_it_refuses_what_kogc_refuses(text, tmp_path):
    assert faults(text)
    with pytest.raises(kogc.KogcError, match=r"spec\.yaml:2:"):
        kogc.load(write(tmp_path / "spec.yaml", f"extends: smollm2-135m\n{text}\n"), "random", "reference")
