"""Selecting the cluster that a command works on, and the commands that act on a cluster."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from texbias.cli.user_components import list_component_names
from texbias.cli.views.console import AddressOption, ClusterOption, console, format_count
from texbias.config.grid import Grid
from texbias.config.options import Options
from texbias.config.user_source import SourceFile, list_uninstalled_files
from texbias.errors import InputError
from texbias.execution.job_client import RemoteCluster
from texbias.execution.launch_state import delete_launch_record, find_launched_clusters, list_cluster_files


def select_remote(
    cluster: Path | None, address: str | None, local: bool = False, local_options: Sequence[str] = ()
) -> RemoteCluster:
    """Return the cluster to submit to, if any. `local_options` are the options that name a local path."""
    if local and (cluster or address):
        raise InputError("--local cannot be combined with --cluster or --address.")
    if cluster or address or local or os.environ.get("RAY_ADDRESS"):
        return RemoteCluster(cluster, address)
    if not (files := find_launched_clusters()):
        return RemoteCluster()
    choices = " or ".join(f"--cluster {shlex.quote(str(file))}" for file in files)
    if local_options:
        reason = " and ".join(local_options)
        print(
            f"Working on this machine because of {reason}. For the cluster, add {choices}.", file=sys.stderr
        )
        return RemoteCluster()
    if len(files) > 1:
        raise InputError(
            f"{len(files)} clusters were started from this checkout. Add {choices}, "
            "or remove one with `texbias forget-cluster FILE`."
        )
    return RemoteCluster(files[0], is_default=True)


def list_explicit_options(context: typer.Context, excluded_names: Sequence[str] = ()) -> list[str]:
    """Return the options on the command line, so that the others take the cluster's defaults."""
    arguments, excluded_names = [], ("target", "cluster", "address", *excluded_names)
    for option in context.command.params:
        source = context.get_parameter_source(str(option.name))
        if source and source.name == "COMMANDLINE" and option.name not in excluded_names:
            value, flag = context.params[str(option.name)], option.opts[0]
            values = value if isinstance(value, list | tuple) else [value]
            arguments += [flag] if value is True else [f"{flag}={item}" for item in values]
    return arguments


def list_job_source_files(grid: Grid, options: Options) -> list[SourceFile]:
    """Return the user's files that a job needs, whether or not the cluster has data for a real sweep."""
    grids = [variant.apply_overrides(options.set or {}) for variant in (grid, grid.to_demo())]
    for variant in grids:
        variant.list_recipes()  # raises for an invalid grid, before the cluster is contacted
    return list_uninstalled_files(
        name for variant in grids for name in list_component_names(variant, options)
    )


def run_remotely(
    remote: RemoteCluster, file: Path, source_files: list[SourceFile], arguments: list[str]
) -> None:
    console.print(f"Sweep {file.stem}, as a job on {remote}", style="bold")
    stop_command = shlex.join(["texbias", "stop", *remote.cli_options])
    with remote.open_job_client() as client:
        job_id = client.submit(["run", *arguments], file, source_files)
        try:
            status = client.stream_logs(job_id, _print_job_line)
        except KeyboardInterrupt:
            console.print(
                f"\nThe job is still running. The same command follows it; `{stop_command}` stops it."
            )
            raise typer.Exit(130) from None
    if status == 0 and "--dry-run" not in arguments:
        head_options = [*remote.cli_options, *(text for text in arguments if text.startswith("--out="))]
        suffix = f", with {shlex.join(head_options)}" if head_options else ""
        console.print(
            f"Those paths are on the head. From here: texbias status, heatmap, report or ui{suffix}"
        )
    raise typer.Exit(status)


def _print_job_line(line: str) -> None:
    if not line.startswith("Browse the runs:"):  # that command works only on the head
        console.print(line)


def stop_remote_sweeps(cluster: ClusterOption = None, address: AddressOption = None) -> None:
    """Stop the sweeps that were submitted to a cluster. Their results and checkpoints are kept."""
    if not (remote := select_remote(cluster, address)):
        raise InputError("Name the cluster with --cluster or --address. Ctrl-C stops a local sweep.")
    with remote.open_job_client() as client:
        console.print(f"Stopped {format_count(client.stop_sweeps(), 'sweep')} on {remote}")


def forget_cluster(
    file: Annotated[Path | None, typer.Argument(help="Default: every cluster file of this checkout.")] = None,
) -> None:
    """Make this machine the default again, after `ray down`. This stops no machine."""
    if file and not file.is_file():
        raise InputError(f"There is no cluster file {file}.")
    paths = [file] if file else list_cluster_files()
    names = " and ".join(str(path) for path in paths if delete_launch_record(path))
    console.print(f"Forgot the cluster of {names}." if names else "No cluster is recorded.")


def serve_remotely(remote: RemoteCluster, options: Sequence[str], port: int) -> None:
    if not remote.cluster_file:
        raise InputError("`ui` forwards MLflow's port over ssh, so it needs --cluster FILE, not --address.")
    with remote.forward_dashboard():  # `ray exec` reports an unreachable cluster with a traceback
        console.print(f"MLflow will run on {remote}, forwarded to http://127.0.0.1:{port}")
    head_command = f"cd && texbias {shlex.join(['ui', '--local', f'--port={port}', *options])}"
    command = remote.build_ray_command("exec", head_command, "--port-forward", str(port))
    os.execve(sys.executable, command, remote.create_ray_environment())
