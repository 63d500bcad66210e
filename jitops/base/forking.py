"""Makes os.fork() safe while another thread makes a first call.

A child has only the thread that forked, so it could never take a lock that another thread held, such as that
of a module being imported. A fork therefore waits until the loader's other threads are done or asleep.
"""

import _thread
import contextlib
import os
import sys
import time
from collections.abc import Iterator

_PATIENCE_SECONDS = 60

_gate = _thread.RLock()  # held across a fork
_busy: set[int] = set()
_private_descriptors: set[int] = set()
_precedes_logging = "logging" in sys.modules


@contextlib.contextmanager
def _state(*, busy: bool) -> Iterator[None]:
    thread = _thread.get_ident()
    was_busy = thread in _busy
    _become(thread, busy)
    try:
        yield
    finally:
        _become(thread, was_busy)


def _become(thread: int, busy: bool) -> None:
    if not busy:
        _busy.discard(thread)
    elif thread not in _busy:
        with _gate:
            _busy.add(thread)


@contextlib.contextmanager
def held_off() -> Iterator[None]:
    """Other threads' forks wait meanwhile. Also a decorator."""
    global _precedes_logging
    if not _precedes_logging and "logging" in sys.modules:
        # Its hook takes a lock that imports need, and the hook that was registered last runs first.
        _precedes_logging = True
        _register()
    with _state(busy=True):
        yield


def allowed() -> contextlib.AbstractContextManager[None]:
    """For a long wait within held_off()."""
    return _state(busy=False)


def keep_from_children(descriptor: int) -> int:
    """For a lock or a pipe whose closing must mean that this process has let go."""
    _private_descriptors.add(descriptor)
    return descriptor


def close(descriptor: int) -> None:
    _private_descriptors.remove(descriptor)
    os.close(descriptor)


def _before() -> None:
    _gate.acquire()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _busy - {_thread.get_ident()} and time.monotonic() < deadline:
        time.sleep(0.001)


def _in_child() -> None:
    _busy.intersection_update({_thread.get_ident()})
    for descriptor in list(_private_descriptors):
        close(descriptor)
    _gate.release()


def _register() -> None:
    os.register_at_fork(before=_before, after_in_parent=_gate.release, after_in_child=_in_child)


_register()
