"""Heartbeats for a long call that cannot report its own progress."""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

_POLL_INTERVAL_SECONDS = 0.1


class BackgroundCall:
    """Runs `function` on another thread during `iterate_heartbeats`. `future` then has its outcome."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self.future: Future[object]

    def iterate_heartbeats(self) -> Iterator[None]:
        """Yield whenever the call is at another instruction, so a call that hangs still times out."""
        pool = ThreadPoolExecutor(1)
        thread_id, last_instruction = pool.submit(threading.get_ident).result(), None
        self.future = pool.submit(self._function)
        pool.shutdown(wait=False)
        while wait([self.future], _POLL_INTERVAL_SECONDS).not_done:
            if (instruction := _get_current_instruction(thread_id)) != last_instruction:
                last_instruction = instruction
                yield


def _get_current_instruction(thread_id: int) -> object:
    frame = sys._current_frames().get(thread_id)
    return frame and (frame.f_code, frame.f_lasti)
