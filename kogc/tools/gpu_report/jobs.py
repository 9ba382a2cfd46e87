"""Each job has a process, so that a fault or a hang ends only that job. The parent never opens a driver."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TypeVar

from kogc.base.errors import KogcError
from kogc.base.host import usable_cores

T = TypeVar("T")
_FORK = multiprocessing.get_context("fork")
_MOST_BUILDERS = 12


class JobFailed(Exception):
    def __init__(self, cause: str, status: str = "failed") -> None:
        super().__init__(cause)
        self.status = status


def run(job: Callable[[], T], deadline: float) -> T:
    (result,) = stream(lambda: [job()], deadline)
    return result


def stream(job: Callable[[], Iterable[T]], deadline: float) -> Iterator[T]:
    """A job's results, as it makes them."""
    if deadline <= time.monotonic():
        raise JobFailed("no time was left", "skipped")
    messages, sender = _FORK.Pipe(duplex=False)
    with messages, _running(lambda: _answer(job, sender)) as process:
        sender.close()
        while messages.poll(max(deadline - time.monotonic(), 0)):
            try:
                kind, value = messages.recv()
            except EOFError:
                process.join(5)
                raise JobFailed(f"its process ended with status {process.exitcode}") from None
            if kind == "error":
                raise JobFailed(value)
            if kind == "end":
                return
            yield value
        raise JobFailed("it was still running when its section's time ran out", "stopped")


@contextlib.contextmanager
def in_background(builds: Sequence[Callable[[], object]]) -> Iterator[None]:
    """Fills the compile cache on spare cores, in order. What fails here fails again in its job, which says why."""
    taken = _FORK.Value("i", 0)

    def work() -> None:
        os.nice(10)
        while True:
            with taken.get_lock():
                number, taken.value = taken.value, taken.value + 1
            if number >= len(builds):
                return
            with contextlib.suppress(Exception):
                builds[number]()

    with contextlib.ExitStack() as builders:
        for _ in range(min(usable_cores() - 1, _MOST_BUILDERS)):
            builders.enter_context(_running(work))
        yield


def _answer(job: Callable[[], Iterable[object]], sender: Connection) -> None:
    try:
        for result in job():
            sender.send(("result", result))
        sender.send(("end", None))
    except KogcError as error:
        sender.send(("error", str(error)))
    except Exception:
        sender.send(("error", traceback.format_exc(limit=-3)))


@contextlib.contextmanager
def _running(work: Callable[[], None]) -> Iterator[BaseProcess]:
    """In a process group of its own, so that its compilers end with it."""

    def start() -> None:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)  # or the parent would take this process's signals for its own
        work()

    process = _FORK.Process(target=start, daemon=True)
    process.start()
    assert process.pid
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join(10)
