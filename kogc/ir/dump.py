"""How `kogc compile --dump-ir` sees the compiler's work."""

from __future__ import annotations

from collections.abc import Callable

from kogc.ir.graph import Graph
from kogc.ir.schedule import Schedule

# It is given each pass's name and result, before that is verified. The last result is the kernel's source.
Dump = Callable[[str, Graph | Schedule | str], None]
NO_DUMP: Dump = lambda name, result: None  # noqa: E731
