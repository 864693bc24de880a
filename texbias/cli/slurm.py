"""Submitting a sweep as a Slurm job."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from texbias.cli.remote import list_explicit_options
from texbias.cli.views.console import console
from texbias.config.grid import Grid
from texbias.config.options import Options
from texbias.errors import InputError
from texbias.sweep.run import prepare_plan

SlurmOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Submit a Slurm job with the sbatch options in this YAML file. --dry-run prints its script.",
    ),
]


def submit_to_slurm(
    context: typer.Context, slurm_file: Path, grid: Grid, sweep_file: Path, options: Options
) -> None:
    from texbias.execution import slurm_script
    from texbias.tracking.driver_lock import acquire_driver_lock

    if any(context.params[name] for name in ("local", "cluster", "address")):
        raise InputError("--slurm cannot be combined with --local, --cluster or --address.")
    config = slurm_script.load_slurm_config(slurm_file)
    if not options.dry_run:
        slurm_script.require_sbatch()
    # Reports bad input before the job waits in the queue, and downloads what compute nodes may not reach.
    name = prepare_plan(grid, sweep_file.stem, options).name
    arguments = [
        *(["-m", "texbias", "run"] if "target" in context.params else []),
        str(sweep_file.absolute()),
        *list_explicit_options(context, excluded_names=("slurm", "dry_run")),
    ]
    script = slurm_script.build_batch_script(config, name, options.output_directory, arguments)
    if options.dry_run:
        sys.stdout.write(script)
        return
    with acquire_driver_lock(name, options.output_directory):
        pass  # raises if the sweep is running
    job_id, warnings = slurm_script.submit_batch_script(script)
    if warnings:
        print(f"sbatch: {warnings}", file=sys.stderr)
    log_name = (config.options.get("output") or "slurm-%j.out").replace("%j", job_id)
    status_command = shlex.join(["texbias", "status", f"--out={options.output_directory}", "--", name])
    console.print(f"Sweep {name}, as Slurm job {job_id}", style="bold")
    console.print(f"  Log      {log_name}\n  Results  {status_command}\n  Stop     scancel {job_id}")
