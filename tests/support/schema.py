"""What an editor would say of a spec."""

import json

from jsonschema import Draft7Validator

from kogc.base.document import Source, read_document
from tests.support.paths import ROOT

SCHEMA = json.loads((ROOT / "ir" / "spec.schema.json").read_text())


def faults(text):
    return [error.message for error in Draft7Validator(SCHEMA).iter_errors(read_document(Source("", text)).plain())]
