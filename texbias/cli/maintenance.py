"""The commands `list`, `delete`, `gc`, `bundle` and `import`."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from texbias.cli.answers import SweepArgument, WhereOption
from texbias.cli.input_guard import InputGuard
from texbias.cli.result_source import ResultSource, add_source_options
from texbias.cli.views.console import OutOption, console, format_count, print_table
from texbias.config.grid import parse_assignments
from texbias.config.options import Options
from texbias.errors import InputError
from texbias.io.files import format_bytes, sanitize_file_name
from texbias.io.paths import StoragePath

if TYPE_CHECKING:
    from texbias.maintenance.removal import RemovalPlan
    from texbias.tracking.store import TrackingStore

_MAX_LISTED_ITEMS = 10

StorageOption = Annotated[
    str | None,
    typer.Option(
        metavar="DIR|URI", help="The sweeps' --storage. Default: TEXBIAS_STORAGE, or else OUT/runs."
    ),
]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Only show what would be removed.")]


def _get_storage_root(output_directory: Path, storage: str | None) -> StoragePath:
    return Options(out=output_directory, storage=storage).storage_root


def _run_on_head(source: ResultSource, command: str, storage: str | None, *arguments: str) -> None:
    options = ["--local", *source.out_arguments, *[f"--storage={storage}"] * bool(storage)]
    print(f"Working on {source.remote}", file=sys.stderr)
    with source.remote.open_job_client() as client:
        console.print(client.capture_output([command, *options, *arguments]))


@add_source_options
def list_sweeps(source: ResultSource, storage: StorageOption = None) -> None:
    """Show each sweep's progress, GPU-hours and disk use."""
    if source.remote:
        return _run_on_head(source, "list", storage)
    from texbias.maintenance.listing import list_sweep_usage
    from texbias.tracking.store import TrackingStore, translate_store_errors

    directory = source.local_directory
    with translate_store_errors():
        sweeps = list_sweep_usage(TrackingStore(directory), _get_storage_root(directory, storage))
    rows = [
        [
            sweep.name,
            f"{sweep.ended_count:,} of {sweep.run_count:,}",
            f"{sweep.failed_count:,}",
            *(f"{hours:,.2f}" for hours in (sweep.gpu_hours, sweep.cpu_hours)),
            *map(format_bytes, (sweep.byte_count, sweep.shared_byte_count)),
        ]
        for sweep in sweeps
    ]
    print_table(["sweep", "runs ended", "failed", "GPU-hours", "CPU-hours", "disk", "shared"], rows)


@add_source_options
def delete_sweep(
    source: ResultSource,
    sweep: SweepArgument,
    where: WhereOption = None,
    status: Annotated[
        list[str] | None, typer.Option(help="Only runs with this status, such as outdated; repeatable.")
    ] = None,
    storage: StorageOption = None,
    yes: YesOption = False,
    dry_run: DryRunOption = False,
) -> None:
    """Remove a sweep, or selected runs, with the weights that no other run needs."""
    if source.remote:
        filters = [
            *(f"--where={text}" for text in where or []),
            *(f"--status={name}" for name in status or []),
        ]
        return _remove_on_head(source, "delete", storage, [*filters, "--", sweep], yes, dry_run)
    from texbias.maintenance.removal import plan_deletion

    create_plan = partial(
        plan_deletion, sweep=sweep, where=parse_assignments(where or []), statuses=status or []
    )
    _remove(source.local_directory, storage, create_plan, yes, dry_run)


@add_source_options
def collect_garbage(
    source: ResultSource, storage: StorageOption = None, yes: YesOption = False, dry_run: DryRunOption = False
) -> None:
    """Remove the weights, checkpoints and decoded images that no sweep refers to."""
    if source.remote:
        return _remove_on_head(source, "gc", storage, [], yes, dry_run)
    from texbias.maintenance.removal import plan_collection

    _remove(source.local_directory, storage, plan_collection, yes, dry_run)


def _remove_on_head(
    source: ResultSource, command: str, storage: str | None, arguments: list[str], yes: bool, dry_run: bool
) -> None:
    if dry_run or not yes:
        _run_on_head(source, command, storage, "--dry-run", *arguments)
    if not dry_run and (yes or typer.confirm("Remove them?", abort=True)):
        _run_on_head(source, command, storage, "--yes", *arguments)


def _remove(
    directory: Path,
    storage: str | None,
    create_plan: Callable[[TrackingStore, StoragePath], RemovalPlan],
    yes: bool,
    dry_run: bool,
) -> None:
    from texbias.maintenance.removal import apply_removal, lock_results
    from texbias.tracking.store import TrackingStore, translate_store_errors

    with translate_store_errors():
        store, storage_root, confirmed_plan = (
            TrackingStore(directory),
            _get_storage_root(directory, storage),
            None,
        )
        if dry_run or not yes:
            with lock_results(store):
                _print_plan(confirmed_plan := create_plan(store, storage_root))
            if dry_run or confirmed_plan.is_empty:
                return
            # Without the lock, so that an unanswered question keeps no sweep from starting.
            typer.confirm("Remove them?", abort=True)
        with lock_results(store):
            plan = create_plan(store, storage_root)
            if not confirmed_plan:
                _print_plan(plan)
            elif plan != confirmed_plan:
                raise InputError(
                    "The results have changed meanwhile, so nothing was removed. Repeat the command."
                )
            apply_removal(store, plan)
    if not plan.is_empty:
        console.print("Removed.")


def _print_plan(plan: RemovalPlan) -> None:
    console.print("There is nothing to remove." if plan.is_empty else "To remove:")
    if plan.experiment_id or plan.run_ids:
        runs = "The whole sweep, with " * bool(plan.experiment_id) + format_count(len(plan.run_ids), "run")
        _print_items(f"{runs} and their artifacts", sum(plan.artifacts.values()), plan.run_names)
    groups: dict[str, Mapping[Any, int]] = {"storage": plan.storage_files, "cache": plan.cache_entries}
    for location, sizes in groups.items():
        if paths := sorted((path for path in sizes if sizes[path]), key=lambda path: -sizes[path]):
            _print_items(f"{format_count(len(paths), 'file')} in the {location}", sum(sizes.values()), paths)
    for note in plan.notes:
        console.print(note)


def _print_items(title: str, byte_count: int, items: Sequence[object]) -> None:
    console.print(f"  {title}: {format_bytes(byte_count)}")
    for item in items[:_MAX_LISTED_ITEMS]:
        console.print(f"    {item}")
    if len(items) > _MAX_LISTED_ITEMS:
        console.print(f"    and {len(items) - _MAX_LISTED_ITEMS:,} more")


@add_source_options
def bundle_sweep(
    source: ResultSource,
    sweep: SweepArgument,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="A .zip file. Default: SWEEP.zip.")
    ] = None,
    weights: Annotated[bool, typer.Option("--weights", help="Include the runs' final weights.")] = False,
) -> None:
    """Write a sweep as one archive, which `texbias import` reads on another machine."""
    if source.remote:
        raise InputError(
            f"The results are on {source.remote}. Run `texbias bundle` on its head with `ray exec`, "
            "and fetch the file with `ray rsync-down`. For this machine's results, add --local."
        )
    from texbias.analysis.formatting.export import check_suffix
    from texbias.maintenance.bundle import write_bundle
    from texbias.tracking.store import TrackingStore, translate_store_errors

    check_suffix(path := (output or Path(f"{sanitize_file_name(sweep)}.zip")).expanduser(), ("zip",))
    InputGuard(source.local_directory).check_output_paths([path])
    with translate_store_errors():
        store, files = TrackingStore(source.local_directory), _render_bundle_files(source, sweep)
        run_count, weights_count = write_bundle(store, sweep, path, files, weights)
    content = format_count(run_count, "run") + f", {weights_count:,} with weights" * weights
    console.print(f"Wrote {path}: {content}, {format_bytes(path.stat().st_size)}")


def _render_bundle_files(source: ResultSource, sweep: str) -> dict[str, bytes]:
    """Return the files for a reader without texbias. They are drawn now, so that they match the runs."""
    from texbias.analysis.answer import render_figure
    from texbias.analysis.formatting.export import format_csv
    from texbias.analysis.heatmap import heatmap_cells
    from texbias.analysis.recipes import group_recipes
    from texbias.analysis.report.page import build_report
    from texbias.tracking.results import SweepResults

    results = source.read_available_results(sweep)
    if not isinstance(results, SweepResults):  # no run has finished
        return {"runs.csv": format_csv(results.assign(weights=None)).encode()}
    results = dataclasses.replace(results, runs=results.runs.assign(weights=None))  # this machine's paths
    files = {
        "runs.csv": format_csv(results.runs).encode(),
        "report.html": build_report(group_recipes(results, needs_bias=False)).html.encode(),
    }
    with suppress(InputError):  # the runs form no grid
        files["heatmap.pdf"] = render_figure(heatmap_cells(results), "pdf")
    return files


def import_sweep(
    bundle: Annotated[Path, typer.Argument(help="A file from `texbias bundle`.")],
    name: Annotated[str | None, typer.Option(help="The sweep's name here. Default: its own.")] = None,
    out: OutOption = Path("results"),
    storage: StorageOption = None,
) -> None:
    """Add a bundle's sweep to the results on this machine."""
    from texbias.maintenance.bundle import import_bundle
    from texbias.tracking.store import translate_store_errors

    out = Options(out=out).output_directory
    with translate_store_errors():
        name, run_count = import_bundle(bundle.expanduser(), out, _get_storage_root(out, storage), name)
    console.print(f"Imported the sweep {name} into {out}: {format_count(run_count, 'run')}")
