"""The results that a command reads: those in a directory on this machine, or on a cluster's head."""

import functools
import inspect
import json
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from texbias.cli.remote import select_remote
from texbias.cli.views.console import AddressOption, ClusterOption, LocalOption, OutOption, build_figure_path
from texbias.errors import InputError
from texbias.execution.job_client import RemoteCluster
from texbias.io.paths import get_default_output_directory

if TYPE_CHECKING:
    import pandas as pd

    from texbias.tracking.results import SweepResults


@dataclass(frozen=True)
class ResultSource:
    remote: RemoteCluster
    results_directory: Path | None  # --out, on the machine that has the results

    @property
    def local_directory(self) -> Path:
        """The results directory on this machine, which also receives the figures of a cluster's results."""
        if self.results_directory and not self.remote:
            return self.results_directory
        return get_default_output_directory()

    @property
    def out_arguments(self) -> list[str]:
        return [f"--out={self.results_directory}"] if self.results_directory else []

    def get_figure_path(self, name: str, suffix: str = "png") -> Path:
        return build_figure_path(self.local_directory, name, suffix)

    def read_tables(self, sweep: str | None) -> list[pd.DataFrame]:
        """Return the run table of `sweep`, or of every sweep if it is None."""
        if self.remote:
            from texbias.tracking.serialization import decode_tables

            return decode_tables(self._read_from_head("dump-tables", [] if sweep is None else [sweep]))
        from texbias.tracking.table import read_runs, read_sweeps

        directory = self.local_directory
        return read_sweeps(directory) if sweep is None else [read_runs(sweep, directory)]

    def read_results(self, sweeps: Sequence[str]) -> SweepResults:
        if self.remote:
            from texbias.tracking.serialization import decode_results

            return decode_results(self._read_from_head("dump-results", sweeps))
        from texbias.tracking.details import read_results

        return read_results(sweeps, self.local_directory)

    def read_available_results(self, sweep: str) -> SweepResults | pd.DataFrame:
        """Return the sweep's results, or only its run table if its decisions cannot be read."""
        if not self.remote:
            from texbias.tracking.details import read_available_results

            return read_available_results(sweep, self.local_directory)
        try:
            return self.read_results([sweep])
        except InputError:
            return self.read_tables(sweep)[0]

    def log_report(self, sweep: str, html: str, metrics: Mapping[str, float], front: Sequence[str]) -> None:
        if not self.remote:
            from texbias.tracking.report_run import log_report

            log_report(sweep, self.local_directory, html, metrics, front)
            return
        with tempfile.TemporaryDirectory() as directory, self.remote.open_job_client() as client:
            (file := Path(directory, "report.json")).write_text(json.dumps([sweep, html, metrics, front]))
            client.capture_output(["load-report", *self.out_arguments], file)

    def _read_from_head(self, command: str, sweeps: Sequence[str]) -> str:
        print(f"Reading from {self.remote}", file=sys.stderr)
        with self.remote.open_job_client() as client:
            return client.capture_output([command, *self.out_arguments, "--", *sweeps]).splitlines()[-1]


def _select_source(
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The results directory: on this machine, or with --cluster or --address on the head. "
            "Default: TEXBIAS_OUT, or else results.",
        ),
    ] = None,
    local: LocalOption = False,
    cluster: ClusterOption = None,
    address: AddressOption = None,
) -> ResultSource:
    return ResultSource(select_remote(cluster, address, local, ["--out"] if out else []), out)


def add_source_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's first parameter, a `ResultSource`, with the options that select one."""
    source_options = inspect.signature(_select_source).parameters

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        command(_select_source(**{name: arguments.pop(name) for name in source_options}), **arguments)

    _, *command_options = inspect.signature(command).parameters.values()
    run_command.__signature__ = inspect.Signature([*command_options, *source_options.values()])  # type: ignore[attr-defined]
    return run_command


# The head's side of `ResultSource`: hidden commands, which run there as jobs.


def dump_tables(
    sweep: Annotated[str | None, typer.Argument()] = None, out: OutOption = Path("results")
) -> None:
    from texbias.tracking.serialization import encode_tables

    print(encode_tables(ResultSource(RemoteCluster(), out).read_tables(sweep)))


def dump_results(sweeps: list[str], out: OutOption = Path("results")) -> None:
    from texbias.tracking.serialization import encode_results

    print(encode_results(ResultSource(RemoteCluster(), out).read_results(sweeps)))


def load_report(file: Path, out: OutOption = Path("results")) -> None:
    ResultSource(RemoteCluster(), out).log_report(*json.loads(file.read_text()))
