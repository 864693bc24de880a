"""`Sweep`, which runs as a script or from Python."""

import logging
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from texbias.cli.local_run import print_failures
from texbias.cli.sweep_command import create_sweep_command
from texbias.cli.views.console import create_app, create_console, run_app
from texbias.cli.views.progress import ConsoleCallback
from texbias.config.grid import Grid
from texbias.config.options import Options
from texbias.sweep.run import run_sweep

if TYPE_CHECKING:
    from texbias.sweep.driver import SweepOutcome


class Sweep(Grid):
    """A base recipe and its axes. `Grid` describes the parameters."""

    def __call__(self) -> None:
        """Run with the command line's options, and exit."""
        app = create_app()
        command = create_sweep_command(lambda _: (self, Path(sys.argv[0])), takes_target=False)
        app.command(help=sys.modules["__main__"].__doc__)(command)
        run_app(app)

    def run(self, name: str, *, progress: bool = True, **options: Any) -> SweepOutcome:
        """Run the sweep with the fields of `Options`. Without `data`, it is a demo named `NAME-demo`.

        With `progress`, the plan and the progress go to stderr, or to the cell's output in a notebook.
        """
        _suppress_widget_warnings()
        with ConsoleCallback(create_console(stderr=True)) if progress else nullcontext() as callback:
            outcome = run_sweep(self, name, Options(**options), callback)
        if progress and outcome.failures:
            print_failures(outcome.failures)

        from texbias.cli.views.outcome import DisplayableOutcome

        return DisplayableOutcome(**vars(outcome))


def _suppress_widget_warnings() -> None:
    """Imported in a notebook, tqdm and Ray ask the user to install ipywidgets, which a sweep does not use."""
    warnings.filterwarnings("ignore", "IProgress not found")
    logging.getLogger("ray.widgets.util").setLevel(logging.WARNING)
