"""A spec's `gguf` key: what a GGUF file calls its family, the config's keys, and the weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kogc.base.document import Code, Item
from kogc.base.errors import SourceError

METHOD = "gguf"  # the `quant_method` of a config that was made from such a file


@dataclass(frozen=True)
class GgufNames:
    architecture: str | None = None
    config: Mapping[str, Any] = field(default_factory=dict)  # for each key, its sources, or a mapping of such
    weights: Mapping[str, Code] = field(default_factory=dict)

    def overlaid(self, item: Item) -> GgufNames:
        keys = {
            name: value for name, (_, value) in item.entries("`gguf`", ("architecture", "config", "weights")).items()
        }
        weights = keys["weights"].entries("`weights`") if "weights" in keys else {}
        return GgufNames(
            keys["architecture"].text("`architecture`").text if "architecture" in keys else self.architecture,
            _merged(self.config, keys["config"]) if "config" in keys else self.config,
            {**self.weights, **{name: value.text("a tensor's name") for name, (_, value) in weights.items()}},
        )

    @property
    def listed(self) -> list[str]:
        """The tensors whose values go into the config."""
        sources: list[str] = []
        self.values(sources.append)
        return [each.removeprefix("values ") for each in sources if each.startswith("values ")]

    def values(self, find: Callable[[str], Any]) -> dict[str, Any]:
        """Each key takes the first source that `find` gives a value for. A source that is not text is a default."""

        def filled(keys: Mapping[str, Any], is_group: bool) -> dict[str, Any]:
            found, usual = dict[str, Any](), dict[str, Any]()
            for key, sources in keys.items():
                if isinstance(sources, dict):
                    given, defaults = [filled(sources, True) or None], []
                else:
                    given = [find(each) for each in sources if isinstance(each, str)]
                    defaults = [each for each in sources if not isinstance(each, str)]
                if (value := next((each for each in given if each is not None), None)) is not None:
                    found[key] = value
                elif defaults:
                    usual[key] = defaults[0]
            return usual | found if found or not is_group else {}

        return filled(self.config, False)


def _merged(old: Mapping[str, Any], item: Item) -> dict[str, Any]:
    merged = dict(old)
    for key, (_, value) in item.entries("`config`").items():
        if isinstance(plain := value.plain(), dict):
            merged[key] = _merged(before if isinstance(before := old.get(key), dict) else {}, value)
        elif any(isinstance(each, list | dict) for each in (plain if isinstance(plain, list) else ())):
            raise SourceError(value.where, f"`{key}` needs a key of the file, or a list of them and a default")
        else:
            merged[key] = plain if isinstance(plain, list) else [plain]
    return merged
