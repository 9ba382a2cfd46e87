"""What may befall a process: an interruption at any line, and a fork."""

import itertools
import os
import signal
import sys
import traceback
import warnings


def interrupt():
    raise KeyboardInterrupt


def interruptions(call, mishap=interrupt, expected=KeyboardInterrupt):
    """Makes the call again and again, each time with the mishap before one more of this thread's lines.

    It yields each call's result, or None if that raised what is expected, and ends when a call has too few lines.
    """
    for fatal in itertools.count():
        lines = itertools.count()

        def trace(frame, event, _, lines=lines, fatal=fatal):
            if event == "line" and next(lines) == fatal:
                mishap()
            return trace

        result, before, hook = None, sys.gettrace(), sys.unraisablehook
        sys.unraisablehook = lambda _: None  # a finaliser's KeyboardInterrupt is only printed
        try:
            sys.settrace(trace)
            result = call()
        except expected:
            pass
        finally:
            sys.settrace(before)
            sys.unraisablehook = hook
        if next(lines) <= fatal:
            assert fatal > 10
            return
        yield result


def in_a_fork(child):
    """The child must neither raise nor hang."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of a fork with threads
        pid = os.fork()
    if not pid:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)
            child()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
