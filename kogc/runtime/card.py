"""A GPU as its driver describes it, and whether a kernel suits it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations

from kogc.base.errors import KogcError
from kogc.target import Target, load_target, shipped_targets
from kogc.toolchain import toolchain_for

WITHOUT_A_GPU = "use --target cpu, or add --emulate to run a GPU's kernel, slowly, on this CPU"
_OLD_DRIVER = {  # remedies, by what is needed and by the driver's major version
    ("CUDA 13.0", "CUDA 12"): "`pip install nvidia-cuda-nvrtc-cu12` and compile it again, or update the driver",
    ("HIP 7.0", "HIP 6"): "update to ROCm 7.0.2 or later",
}


@dataclass(frozen=True)
class Card:
    vendor: str
    index: int
    name: str
    arch: str
    units: int  # SMs, or compute units
    shared_bytes: int  # the most that one block may have
    memory_bytes: int
    cooperative: bool
    driver: str  # worded like a manifest's `needs`
    peers: frozenset[int]  # the other cards whose memory it can reach

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name}, {self.arch})"

    @property
    def unit_name(self) -> str:
        return "SMs" if self.vendor == "nvidia" else "compute units"

    def runs(self, target: Target) -> bool:
        """Code for sm_XY also runs on later minor versions; that for sm_XYa, or for a gfx, only on its own."""
        if target.vendor != self.vendor:
            return False
        built, own = re.fullmatch(r"sm_(\d+)(\d)f?", target.arch), re.fullmatch(r"sm_(\d+)(\d)", self.arch)
        if built and own:
            return built[1] == own[1] and built[2] <= own[2]
        return target.arch in (self.arch, f"{self.arch}a")

    def shipped_target(self) -> Target | None:
        """Chips of one architecture differ in tuning, so the one that the card is named after comes first."""
        suited = [target for target in map(load_target, shipped_targets()) if self.runs(target)]
        return max(suited, key=lambda target: target.name in self.name.lower(), default=None)

    def objection(self, target: Target, needs: dict[str, str]) -> str | None:
        """Why this card cannot run a kernel, and what to do about it."""
        if not self.runs(target):
            own = self.shipped_target()
            remedy = f"compile for --target {own.name}" if own else f"no shipped target suits it, so {WITHOUT_A_GPU}"
            return f"the target {target.name} is for {target.arch}, but this machine has {self}; {remedy}"
        if _version(self.driver) < _version(needed := needs.get("driver", "")):
            cause = f"the kernel needs a driver for {needed} or later, but this one is for {self.driver}"
            return f"{cause}; {_OLD_DRIVER.get((needed, self.driver.partition('.')[0]), 'update it')}"
        if not self.cooperative:
            return f"{self} cannot launch kernels cooperatively, as blocks that wait for one another need"
        if self.units < target.blocks:
            return (
                f"the kernel has {target.blocks} blocks, but {self} has only {self.units} {self.unit_name}; "
                f"compile with --blocks {self.units}"
            )
        return None


def choose_cards(cards: Sequence[Card], target: Target, needs: dict[str, str]) -> list[Card]:
    """The first that can run the kernel together, one a rank. If none suits, the error is about the nearest."""
    if not (suited := [card for card in cards if not card.objection(target, needs)]):
        raise KogcError(max(cards, key=lambda card: card.runs(target)).objection(target, needs))
    if len(suited) < target.ranks:
        raise KogcError(
            f"tp {target.ranks} needs {target.ranks} GPUs that suit {target.name}, but this machine shows "
            f"{len(suited)}; use a smaller --tp"
        )
    apart = [(a, b) for a, b in permutations(suited, 2) if b.index not in a.peers]

    def grow(team: list[Card], rest: list[Card]) -> list[Card] | None:
        if len(team) == target.ranks:
            return team
        for i, card in enumerate(rest):
            linked = [each for each in rest[i + 1 :] if each.index in card.peers and card.index in each.peers]
            if len(team) + 1 + len(linked) >= target.ranks and (found := grow([*team, card], linked)):
                return found
        return None

    if not (team := grow([], suited)):
        raise KogcError(
            f"tp {target.ranks} needs {target.ranks} GPUs that can all reach each other's memory, but {apart[0][0]} "
            f"cannot reach {apart[0][1]}; check the links and any IOMMU or ACS setting, or use a smaller --tp"
        )
    return team


def first_supported(cards: Sequence[Card]) -> tuple[Card, Target]:
    """The first card that a shipped target suits, and that target, with no more blocks than the card holds."""
    objections = []
    for card in cards:
        if target := card.shipped_target():
            target = replace(target, blocks=min(target.blocks, card.units))
            if not (objection := card.objection(target, toolchain_for(target).needs(target))):
                return card, target
            objections.append(objection)
    raise KogcError(objections[0] if objections else f"no shipped target suits {cards[0]}")


def _version(text: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", text)]
