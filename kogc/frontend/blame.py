"""Places a fault at the config's line where the config is to blame, and else at the spec's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kogc.base.errors import Location, SourceError
from kogc.base.files import is_shipped
from kogc.frontend.values import Mistake, plain
from kogc.spec.config import Config


class Blame:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.read: list[str] = []  # config keys, in the order in which they were read

    def refusal(self, cause: str, keys: Sequence[str], where: Location) -> SourceError:
        if not (keys := list(dict.fromkeys(keys))):
            return SourceError(where, cause)
        found = ", ".join(map(self.config.describe, keys[:8]))
        return SourceError(self.config.where(keys[0]), f"{cause}: {found}", f"{where}: {where.text.strip()}")

    def mistake(self, mistake: Mistake, where: Location) -> SourceError:
        """Python shares null, booleans and small numbers, so one of those may as well come from a user's own code."""
        shipped = is_shipped(where.file)
        culprits = [
            value
            for value in mistake.culprits
            if isinstance(value, str | float | list | dict)
            or (shipped and not (type(value) is int and 0 < value < 257))
        ]
        error = self.refusal(str(mistake), keys := self.sources(culprits), where)
        if shipped and not keys and self.config.file:
            error.notes.append(f"the config is {self.config.file}")
        return error

    def sources(self, values: Sequence[Any]) -> list[str]:
        """The key read last that holds one of these very values, if any does."""
        wanted = {id(plain(value)) for value in values}
        for key in dict.fromkeys(reversed(self.read)):
            found = self.config.values[key]
            inner = found.values() if isinstance(found, dict) else found if isinstance(found, list) else ()
            if any(id(each) in wanted for each in (found, *inner)):
                return [key]
        return []
