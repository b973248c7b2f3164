"""The backend's own threads, which sleep on a queue until there is work."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

# Threads wait on queues and not on events or executors, whose Python code Ctrl-C can leave with a lock held.
Queue = SimpleQueue[Any]


class Workers:
    """One thread for each queue, which may be the same queue again. It calls `work` with each item."""

    def __init__(self, name: str, queues: Sequence[Queue], work: Callable[[Any], None]) -> None:
        """`work` must keep alive the memory that it uses, and must not refer to the owner of these workers."""
        threads = [threading.Thread(target=_serve, args=(queue, work), name=name, daemon=True) for queue in queues]
        self.dismiss = weakref.finalize(self, _dismiss, threads, queues, os.getpid())
        for thread in threads:
            thread.start()


def _serve(queue: Queue, work: Callable[[Any], None]) -> None:
    while (item := queue.get()) is not None:
        work(item)


def _dismiss(threads: list[threading.Thread], queues: Sequence[Queue], owner: int) -> None:
    if os.getpid() != owner:  # threads do not survive a fork, but the locks that they held do
        return
    for queue in queues:
        queue.put(None)
    for thread in threads:
        # The collector may call this from the worker itself. The wait keeps native code from outliving the interpreter.
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(timeout=0.2)
