"""Calls a function when the process ends normally, which for a worker of multiprocessing may be without atexit."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def _other_threads() -> list[threading.Thread]:
    """Those that the exit waits for."""
    return [thread for thread in threading.enumerate() if not thread.daemon and thread is not threading.main_thread()]


class ExitHook:
    """The function runs when the threads that are not daemons have ended, and may run more than once."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._finalizer: Any = None
        self._follows_workers = False
        self._has_last_thread = False
        self.has_run = False
        atexit.register(self._run)
        os.register_at_fork(after_in_child=self._forget)

    def renew(self) -> None:
        """Call it whenever there is something new for the function to do."""
        if "multiprocessing.util" not in sys.modules or self._finalizer is not None:
            return
        from multiprocessing import util  # Only a program that has it can be a worker.

        if not self._follows_workers:
            self._follows_workers = True
            util.register_after_fork(self, ExitHook._start_worker)
        self._finalizer = util.Finalize(None, self._end_worker, exitpriority=-sys.maxsize)
        if util.is_exiting() and threading.current_thread() in _other_threads():
            self._end_worker()

    def _forget(self) -> None:
        self._finalizer, self._has_last_thread, self.has_run = None, False, False

    def _start_worker(self) -> None:
        """A worker starts by dropping the finalizers that its imports have made."""
        self._finalizer = None
        self.renew()

    def _end_worker(self) -> None:
        """Finalizers run before the worker's threads are joined, so with any left this becomes the last of them."""
        if self._has_last_thread:  # Two would wait for each other.
            return
        if _other_threads():
            self._has_last_thread = True
            threading.Thread(target=self._run_last, daemon=False).start()
        else:
            self._run()

    def _run_last(self) -> None:
        while others := [thread for thread in _other_threads() if thread is not threading.current_thread()]:
            with suppress(RuntimeError):  # It is listed a moment before it has started.
                others[0].join()
        self._run()

    def _run(self) -> None:
        self.has_run = True
        self._function()
