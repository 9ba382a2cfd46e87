"""A model's checkpoint and its drafter's, as one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kogc.checkpoint import Checkpoint, Tensor
from kogc.weights import OF_DRAFTER, Weight


class Paired(Checkpoint):
    def __init__(self, model: Checkpoint, drafter: Checkpoint) -> None:
        self._model, self._drafter, self._drafter_formats = model, drafter, drafter.formats()

    def formats(self) -> dict[str, str]:
        return self._model.formats() | {OF_DRAFTER + name: found for name, found in self._drafter_formats.items()}

    def check(self, weights: Sequence[Weight], ignored: Sequence[str]) -> None:
        found = list(map(self._holder, weights))
        for is_drafter, checkpoint in enumerate((self._model, self._drafter)):
            own = [weight for of_drafter, weight in found if of_drafter == is_drafter]
            checkpoint.check(own, _own_names(ignored, bool(is_drafter)))

    def describe(self, weight: Weight) -> str:
        of_drafter, own = self._holder(weight)
        return (self._drafter if of_drafter else self._model).describe(own)

    def _tensor(self, weight: Weight, index: int | None) -> Tensor:
        of_drafter, own = self._holder(weight)
        return (self._drafter if of_drafter else self._model).tensor(own, index)

    def _holder(self, weight: Weight) -> tuple[bool, Weight]:
        """Whether the drafter's checkpoint has it, and the weight as its holder names it."""
        drafter_s, model_s = _own_names(weight.tensors, True), _own_names(weight.tensors, False)
        of_drafter = not model_s or any(name in self._drafter_formats for name in drafter_s)
        return of_drafter, replace(weight, tensors=drafter_s if of_drafter else model_s)


def _own_names(names: Sequence[str], of_drafter: bool) -> tuple[str, ...]:
    return tuple(name.removeprefix(OF_DRAFTER) for name in names if name.startswith(OF_DRAFTER) == of_drafter)
