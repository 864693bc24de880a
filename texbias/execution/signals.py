"""Makes SIGTERM, which job schedulers send, stop a sweep as SIGINT does."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# How long a stopping sweep waits for checkpoints. Slurm and Kubernetes send SIGKILL after 30 s.
CHECKPOINT_TIMEOUT_SECONDS = 25


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Raise KeyboardInterrupt on the first SIGTERM. Later ones are ignored: a job often gets several."""

    def raise_interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise KeyboardInterrupt

    previous_handler = signal.getsignal(signal.SIGTERM)
    is_default = previous_handler in (signal.SIG_DFL, signal.default_int_handler)
    if not is_default or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGTERM, raise_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def shield_ray_from_sigterm() -> Iterator[None]:
    """Prevent `ray.init` from installing SIGTERM handlers that dump the C stack and exit.

    The processes that it starts inherit a blocked SIGTERM, so workers survive a signal to the whole job.
    """
    from unittest.mock import patch

    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        with (
            patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
            patch("ray._private.utils.set_sigterm_handler"),
        ):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
