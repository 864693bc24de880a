"""A sweep's progress bar, on a terminal and in a notebook."""

import html
import time
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

_NOTEBOOK_UPDATE_INTERVAL_SECONDS = 0.2


class ProgressBar(Protocol):
    def start(self, description: str) -> None: ...

    def update(self, description: str, fraction: float | None = None) -> None:
        """`fraction` is None in a phase whose duration is unknown."""

    def stop(self) -> None:
        """Remove the bar."""


class TerminalProgressBar:
    def __init__(self, console: Console) -> None:
        columns = SpinnerColumn(), BarColumn(), TextColumn("{task.description}", markup=False)
        # Rich would redirect stdout to the console, even one that writes to stderr while stdout is a pipe.
        redirects_stdout = not console.stderr
        self._progress = Progress(*columns, console=console, transient=True, redirect_stdout=redirects_stdout)

    def start(self, description: str) -> None:
        self._task_id = self._progress.add_task(description, total=None)
        self._progress.start()

    def update(self, description: str, fraction: float | None = None) -> None:
        total = None if fraction is None else 1
        self._progress.update(self._task_id, total=total, completed=fraction, description=description)

    def stop(self) -> None:
        self._progress.stop()


class NotebookProgressBar:
    """An HTML element that is updated in place. Rich's bar would need ipywidgets."""

    def start(self, description: str) -> None:
        from IPython.display import DisplayHandle

        self._handle, self._update_time = DisplayHandle(), 0.0
        self._handle.display(_build_mime_bundle(description, None), raw=True)

    def update(self, description: str, fraction: float | None = None) -> None:
        now = time.monotonic()
        if fraction in (None, 1) or now - self._update_time >= _NOTEBOOK_UPDATE_INTERVAL_SECONDS:
            self._handle.update(_build_mime_bundle(description, fraction), raw=True)
            self._update_time = now

    def stop(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)


def _build_mime_bundle(description: str, fraction: float | None) -> dict[str, str]:
    value = "" if fraction is None else f' value="{fraction:.3f}"'
    return {
        "text/plain": description,
        "text/html": f"<progress{value}></progress> {html.escape(description)}",
    }
