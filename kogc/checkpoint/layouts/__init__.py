"""Takes the tensors of each quantised matrix in a safetensors checkpoint as one, named `STEM.weight`."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from kogc.checkpoint.headers import Header, stored_headers
from kogc.checkpoint.layouts import by_column, by_row
from kogc.checkpoint.layouts.groups import order_header
from kogc.formats.methods import Settings, scheme_of
from kogc.formats.scheme import Unsupported
from kogc.weights import ORDER

_PART = re.compile(rf"(.+?)({'|'.join(map(re.escape, (*by_row.ENDINGS, *by_column.ENDINGS)))})")
_STACKED_SCALES = "_scale_inv"  # follows the name of a tensor with all of a layer's experts


def read_headers(folder: Path, settings: Settings | None = None) -> tuple[dict[str, Header], dict[str, Path]]:
    """The tensors that are there, and the files of those that an index lists in vain, as with draft layers."""
    headers, absent = stored_headers(folder)
    stems: dict[str, dict[str, str]] = {}
    for name in (*headers, *absent):
        if match := _PART.fullmatch(name):
            stems.setdefault(match[1], {})[match[2]] = name
        elif (stem := name.removesuffix(_STACKED_SCALES)) != name and (stem in headers or stem in absent):
            stems[stem] = {".weight": stem, ".weight_scale_inv": name}
    for stem, names in stems.items():
        parts = {ending: headers[name] for ending, name in names.items() if name in headers}
        lost = next((absent[name] for name in names.values() if name in absent), None)
        layout = next((each for each in (by_column, by_row) if each.has_matrix(parts)), None)
        if layout or (lost and len(names) > 1):
            for each in parts.values():
                del headers[each.name]
        if lost:
            absent[f"{stem}.weight"] = lost
        elif layout:
            try:
                scheme = scheme_of(settings, stem) if settings else None
                if strays := [each.name for ending, each in parts.items() if ending not in layout.ENDINGS]:
                    raise Unsupported(f"its layout has no place for `{strays[0]}`")
                joined = layout.joined(parts, scheme, settings or {})
            except Unsupported as error:
                joined = replace(layout.codes_of(parts), format="unsupported", problem=str(error))
            headers[f"{stem}.weight"] = joined
            if not joined.problem and scheme and scheme.is_reordered and layout.GROUPS in parts:
                headers[stem + ORDER] = order_header(stem + ORDER, parts[layout.GROUPS], scheme)
    return headers, absent
