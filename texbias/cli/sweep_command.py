"""The options of a sweep, which `python FILE.py` and `texbias run` share."""

import inspect
import os
import shlex
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from texbias.cli.evaluate import StimulusLayoutOption
from texbias.cli.local_run import run_locally
from texbias.cli.remote import list_explicit_options, list_job_source_files, run_remotely, select_remote
from texbias.cli.slurm import SlurmOption, submit_to_slurm
from texbias.cli.views.console import AddressOption, ClusterOption, LocalOption, OutOption, StimuliOption
from texbias.config.grid import Grid, parse_assignments
from texbias.config.options import Options, split_data_option
from texbias.execution.launch_state import find_configured_template
from texbias.io.paths import is_remote_uri


def create_sweep_command(
    load_grid: Callable[[str], tuple[Grid, Path]], takes_target: bool
) -> Callable[..., None]:
    def run(
        context: typer.Context,
        target: Annotated[
            str,
            typer.Argument(metavar="SWEEP", help="A built-in sweep such as lr_wd, or a .py or .yaml file."),
        ] = "",
        data: Annotated[
            list[str] | None,
            typer.Option(
                metavar="[NAME=]PATH",
                help="A dataset directory or a pack; repeatable. Default: TEXBIAS_DATA, or else the demo.",
            ),
        ] = None,
        stimuli: StimuliOption = None,
        stimulus_layout: StimulusLayoutOption = None,
        assignments: Annotated[
            list[str] | None,
            typer.Option(
                "--set",
                metavar="KEY=V[,V…]",
                help="One value fixes a field, several make it an axis; repeatable.",
            ),
        ] = None,
        name: Annotated[
            str | None, typer.Option(help="The sweep's name in MLflow. Default: the file's stem.")
        ] = None,
        out: OutOption = Path("results"),
        storage: Annotated[
            str | None,
            typer.Option(
                metavar="URI",
                help="For weights and checkpoints. Default: TEXBIAS_STORAGE, or else runs/ under --out.",
            ),
        ] = None,
        dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and stop.")] = False,
        max_gpus: Annotated[
            int | None, typer.Option(min=0, metavar="N", help="Use at most N GPUs; 0 for the CPU.")
        ] = None,
        rerun: Annotated[
            bool, typer.Option("--rerun", help="Train the sweep's runs and their parents again.")
        ] = False,
        no_weights: Annotated[
            bool, typer.Option("--no-weights", help="Do not save the final weights.")
        ] = False,
        stream: Annotated[
            bool, typer.Option("--stream", help="Stream the images through FFCV even if they fit in memory.")
        ] = False,
        plain: Annotated[
            bool, typer.Option("--plain", help="Train in eager float32, for debugging.")
        ] = False,
        checkpoint_seconds: Annotated[
            float, typer.Option(min=0, metavar="S", help="The interval between a run's checkpoints.")
        ] = Options.checkpoint_seconds,
        stuck_seconds: Annotated[
            float, typer.Option(min=5, metavar="S", help="Retry a run that shows no progress for this long.")
        ] = Options.stuck_seconds,
        trials: Annotated[int | None, typer.Option(metavar="N", help="A search's number of runs.")] = None,
        min_accuracy: Annotated[
            float | None,
            typer.Option(help="The minimum accuracy of a search or --seeds auto, as a fraction."),
        ] = None,
        prune: Annotated[
            bool, typer.Option("--prune", help="Stop a search's runs early if their accuracy is too low.")
        ] = False,
        maximise: Annotated[
            str | None,
            typer.Option(
                "--maximise",
                "--maximize",
                metavar="METRIC",
                help="What a search maximises beside accuracy. Default: shape_bias.",
            ),
        ] = None,
        seeds: Annotated[
            str | None,
            typer.Option(metavar="auto|fixed", help="auto adds seeds only where they can change the answer."),
        ] = None,
        budget: Annotated[
            int | None,
            typer.Option(metavar="RUNS", help="The most runs of --seeds auto, besides a search's trials."),
        ] = None,
        goal: Annotated[
            str | None,
            typer.Option(
                metavar="front|shape_bias|val_accuracy",
                help="The cells that --seeds auto finds: the Pareto front (default), or a metric's best.",
            ),
        ] = None,
        within: Annotated[
            float | None, typer.Option(metavar="F", help="The tolerance of a --goal metric. Default: 0.01.")
        ] = None,
        suppression: Annotated[
            bool,
            typer.Option("--suppression", help="Also log accuracy with shape, texture or colour removed."),
        ] = False,
        measures: Annotated[
            list[str] | None,
            typer.Option(
                "--measure",
                metavar="NAME",
                help="Also log probes, neighbours or dimensionality, each with optional :LAYER suffixes, "
                "robust_accuracy, human, or your own MODULE:FUNCTION; repeatable.",
            ),
        ] = None,
        ood: Annotated[
            str | None,
            typer.Option(
                metavar="PATH", help="Also log AUROC against a directory's images, or a dataset's val/."
            ),
        ] = None,
        local: LocalOption = False,
        cluster: ClusterOption = None,
        address: AddressOption = None,
        slurm: SlurmOption = None,
    ) -> None:
        """Train and score the runs of a sweep that have no result yet."""
        options = Options(
            data=data or (),
            stimuli=stimuli,
            stimulus_layout=stimulus_layout,
            set=parse_assignments(assignments or []),
            name=name,
            out=out,
            storage=storage,
            dry_run=dry_run,
            max_gpus=max_gpus,
            rerun=rerun,
            weights=not no_weights,
            stream=stream,
            plain=plain,
            checkpoint_seconds=checkpoint_seconds,
            stuck_seconds=stuck_seconds,
            trials=trials,
            min_accuracy=min_accuracy,
            prune=prune,
            maximise=maximise,
            seeds=seeds,
            budget=budget,
            goal=goal,
            within=within,
            suppression=suppression,
            measures=measures or (),
            ood=ood,
            local=local,
        )
        grid, file = load_grid(target)
        if slurm:
            return submit_to_slurm(context, slurm, grid, file, options)
        for signal_number in (signal.SIGINT, signal.SIGTERM):  # also in a shell's background job
            signal.signal(signal_number, signal.default_int_handler)
        arguments = list_explicit_options(context)
        local_options = _list_local_options(arguments)
        if remote := select_remote(cluster, address, local, local_options):
            run_remotely(remote, file, list_job_source_files(grid, options), arguments)
        else:
            if not (local or local_options or os.environ.get("RAY_ADDRESS")):
                _warn_of_unrecorded_cluster()
            run_locally(grid, file.stem, options)

    if not takes_target:
        signature = inspect.signature(run)
        parameters = [parameter for name, parameter in signature.parameters.items() if name != "target"]
        run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return run


def _list_local_options(arguments: list[str]) -> list[str]:
    """Return the options among the `--name=value` arguments that name a path on this machine."""
    assignments = [(name, value) for name, _, value in (argument.partition("=") for argument in arguments)]
    names = [
        name
        for name, value in assignments
        if name in ("--data", "--stimuli", "--ood", "--storage", "--out")
        and not is_remote_uri(split_data_option(value)[1])
    ]
    if os.environ.get("TEXBIAS_DATA") and "--data" not in dict(assignments):
        names.append("TEXBIAS_DATA")  # the cluster would silently use its own data
    return list(dict.fromkeys(names))


def _warn_of_unrecorded_cluster() -> None:
    if file := find_configured_template():
        print(
            f"Working on this machine: {file} is filled in, but `ray up` is not recorded for it. "
            f"If its cluster is up, add --cluster {shlex.quote(str(file))}.",
            file=sys.stderr,
        )
