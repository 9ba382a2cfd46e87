"""One order for all that uses a device.

A kernel fills its GPUs and waits for its peers. If two began in different orders on two GPUs, or a call that waits for
a GPU (a free, say) came between two ranks' launches, each would wait for the other.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator

from kogc.base.errors import KogcError

_CHECK_SECONDS = 0.01


class Turns:
    """Threads go in the order of their coming. One whose turn it is may ask again."""

    def __init__(self) -> None:
        self.has_driver = False  # no driver works in a forked process
        self.refusal: str | None = None  # why this process cannot use the device
        self._line: dict[int, bool] = {}  # each thread, and whether it may go together with others
        self._moved = threading.Condition()
        _all.add(self)

    def check(self) -> None:
        if self.refusal:
            raise KogcError(self.refusal)

    @contextlib.contextmanager
    def take(self, check: Callable[[], None] = lambda: None, together: bool = False) -> Iterator[None]:
        """`check` may raise, to give up waiting."""
        self.check()
        if (thread := threading.get_ident()) in self._line:
            yield
            return
        try:
            with self._moved:
                self._line[thread] = together
                while not self._moved.wait_for(lambda: self._may_go(thread), _CHECK_SECONDS):
                    check()
            yield
        finally:
            with self._moved:
                self._line.pop(thread, None)
                self._moved.notify_all()

    def _may_go(self, thread: int) -> bool:
        place = list(self._line).index(thread)
        return place == 0 or all(list(self._line.values())[: place + 1])

    def _after_fork(self) -> None:
        if self.has_driver:
            self.refusal = (
                "this process was forked from one that had used a GPU, and no driver works after that; "
                "start it with multiprocessing's `spawn`, or fork before `kogc.load`"
            )
        elif self._line:
            self.refusal = (
                "this process was forked while the kernel was running, and the kernel's threads were left behind; "
                "fork between requests, or start it with multiprocessing's `spawn`"
            )
        self._line, self._moved = {}, threading.Condition()


def _forget_threads() -> None:
    for turns in _all:
        turns._after_fork()


_all = weakref.WeakSet[Turns]()
GPU_TURNS = Turns()  # of all GPUs, since a driver's free may wait for any that can reach the memory
os.register_at_fork(after_in_child=_forget_threads)
