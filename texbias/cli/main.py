"""The `texbias` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import texbias
from texbias.cli import answers, generate, maintenance, stylize
from texbias.cli.cka import plot_cka
from texbias.cli.evaluate import evaluate_models
from texbias.cli.heatmap import plot_heatmap
from texbias.cli.input_guard import InputGuard
from texbias.cli.remote import forget_cluster, serve_remotely, stop_remote_sweeps
from texbias.cli.result_source import ResultSource, add_source_options, dump_results, dump_tables, load_report
from texbias.cli.sweep_command import create_sweep_command
from texbias.cli.views.console import console, create_app, run_app
from texbias.config.definitions import load_sweep
from texbias.errors import InputError

app = create_app("Sweeps that measure how training choices move the shape bias of image networks.")
app.command()(create_sweep_command(load_sweep, takes_target=True))
app.command("eval")(evaluate_models)
app.add_typer(generate.app, name="generate")
app.command("stylize")(stylize.stylize_images)
app.command()(stylize.train_decoder)
app.command("cka")(plot_cka)
app.command("stop")(stop_remote_sweeps)
app.command()(forget_cluster)
app.command(hidden=True)(dump_tables)
app.command(hidden=True)(dump_results)
app.command(hidden=True)(load_report)
app.command("list")(maintenance.list_sweeps)
app.command("delete")(maintenance.delete_sweep)
app.command("gc")(maintenance.collect_garbage)
app.command("bundle")(maintenance.bundle_sweep)
app.command("import")(maintenance.import_sweep)
app.command("heatmap")(plot_heatmap)
app.command("tradeoff")(answers.plot_tradeoff)
app.command("effects")(answers.show_effects)
app.command("correlation")(answers.plot_correlation)
app.command("curves")(answers.plot_curves)
app.command("classes")(answers.plot_classes)
app.command("compare")(answers.compare_settings)
app.command("report")(answers.write_report)

SweepArgument = Annotated[str, typer.Argument(metavar="SWEEP", help="The sweep's name.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"texbias {texbias.__version__}")
        raise typer.Exit


@app.callback()
def declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


@app.command("status")
@add_source_options
def show_status(
    source: ResultSource,
    sweep: Annotated[str | None, typer.Argument(help="Default: one line for each sweep.")] = None,
) -> None:
    """Show the progress and results of sweeps."""
    from texbias.cli.views.summary import format_status_line, print_summary

    tables = source.read_tables(sweep)
    if sweep is None:
        console.print("\n".join(map(format_status_line, tables)) or "There are no sweeps yet.")
    else:
        print_summary(tables[0])


@app.command("export")
@add_source_options
def export_runs(
    source: ResultSource,
    sweep: SweepArgument,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="A .csv, .parquet or .tex file.")
    ] = None,
) -> None:
    """Print a sweep as CSV, a row for each run, or write it to a file."""
    from texbias.analysis.formatting.export import format_csv, save_table

    (runs,) = source.read_tables(sweep)
    if output:
        InputGuard(source.local_directory).check_output_paths([output])
        save_table(runs, output)
    else:
        sys.stdout.write(format_csv(runs))


@app.command("ui")
@add_source_options
def launch_ui(source: ResultSource, port: Annotated[int, typer.Option(min=1, max=65535)] = 5000) -> None:
    """Browse the runs in MLflow."""
    if source.remote:
        serve_remotely(source.remote, source.out_arguments, port)
    else:
        from texbias.tracking.ui import serve_ui

        serve_ui(source.local_directory, port)


@app.command("pack")
def create_pack(
    source: Annotated[Path, typer.Argument(help="A dataset directory.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="PATH", help="The pack directory to create.")
    ],
    labeling: Annotated[
        str, typer.Option(help="imagenet also packs the synsets outside the superclasses.")
    ] = "superclass",
    images_per_class: Annotated[
        str, typer.Option(metavar="N|all", help="The largest images_per_class that sweeps will use.")
    ] = "1000",
    compressed: Annotated[
        bool | None,
        typer.Option(
            "--compressed/--raw",
            help="Keep JPEG files as they are, or decode them. Default: raw up to 64 GB.",
        ),
    ] = None,
) -> None:
    """Write a dataset as FFCV files, which --data accepts."""
    from texbias.data.loading.pack_writer import pack_dataset
    from texbias.data.sampling.notes import describe_subset

    subset = pack_dataset(source, output, labeling, images_per_class, compressed)
    train_count, val_count = (len(listing) for listing in subset.listings.values())
    console.print(f"Packed {train_count:,} training and {val_count:,} validation images into {output}")
    for note in describe_subset(subset):
        console.print(f"  {note}")


@app.command("fetch")
def fetch_datasets(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            help="cue-conflict (the default), tiny-imagenet, cifar10, cifar100, svhn, human-benchmark, or a "
            "part of it as human-benchmark/DATASET or human-benchmark/raw-data."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="DIR", help="Default: the user's cache directory."),
    ] = None,
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="Another URL that serves the same archives.")
    ] = None,
    local_directory: Annotated[
        Path | None,
        typer.Option("--from", metavar="DIR", help="Read the official files from DIR, and download nothing."),
    ] = None,
) -> None:
    """Download stimuli or a dataset, verify the checksum, and print the directory."""
    from texbias.data.sources.fetch import fetch_dataset

    if mirror and local_directory:
        raise InputError("--mirror and --from are mutually exclusive.")
    for name in names or ["cue-conflict"]:
        print(fetch_dataset(name, output, mirror, local_directory))


def main() -> None:
    run_app(app)
