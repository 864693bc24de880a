"""`texbias eval`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from texbias.cli.answers import OutputsOption, PeopleOption, check_outputs, print_dataframe, write_outputs
from texbias.cli.input_guard import InputGuard, list_scoring_inputs
from texbias.cli.views.console import OutOption, StimuliOption, console, print_table
from texbias.config.measures import BENCHMARK_NAMES, BUILTIN_MEASURES
from texbias.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

ArchOption = Annotated[
    str | None, typer.Option(help="A checkpoint's architecture, as NAME or 'module:name(width=2)'.")
]
ResolutionOption = Annotated[int, typer.Option(help="A checkpoint's input size in pixels.")]
ChannelValuesOption = Annotated[
    tuple[float, float, float] | None,
    typer.Option(metavar="R G B", help="A checkpoint's normalisation. Default: ImageNet's."),
]
TransformInputOption = Annotated[
    bool | None,
    typer.Option(
        "--transform-input/--no-transform-input",
        help="Whether a checkpoint of googlenet or inception_v3 was trained with transform_input.",
    ),
]
LayoutOption = Annotated[
    str | None, typer.Option(metavar="MODULE:NAME", help="Your own function that lists the images of --data.")
]
StimulusLayoutOption = Annotated[
    str | None, typer.Option(metavar="MODULE:NAME", help="Your own function that lists the --stimuli.")
]


def evaluate_models(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="timm:NAME, torchvision:NAME, hf:NAME, open_clip:NAME, run:SWEEP/KEY, "
            "run:SWEEP/FIELD=V,…, module:function, a model's directory, "
            "a checkpoint as FILE[:ENTRY], or an observer's CSV file.",
        ),
    ],
    stimuli: StimuliOption = None,
    benchmark: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"Score on a benchmark instead: {', '.join(BENCHMARK_NAMES)}. --stimuli then names its "
            "images. For human, a MODEL may be a directory of the toolbox's decisions.",
        ),
    ] = None,
    datasets: Annotated[
        str | None,
        typer.Option(metavar="A,B,…", help="Datasets of --benchmark human. Default: all that are there."),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Processes for --benchmark. Default: one per GPU or core."),
    ] = None,
    mapping: Annotated[
        str | None,
        typer.Option(help="sum (the default) or mean: how to pool the probabilities of a superclass."),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A dataset, for accuracy and cue suppression.")
    ] = None,
    people: PeopleOption = None,
    measure: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[:LAYER…]",
            help=f"A measure of each network: {', '.join(BUILTIN_MEASURES)} or module:name; repeatable.",
        ),
    ] = None,
    pairs: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A stylized dataset, for dimensionality. Default: the stimuli."),
    ] = None,
    stimulus_layout: StimulusLayoutOption = None,
    layout: LayoutOption = None,
    arch: ArchOption = None,
    resolution: ResolutionOption = 224,
    classes: Annotated[
        str | None, typer.Option(metavar="A,B,…", help="The class or synset of each output of a checkpoint.")
    ] = None,
    mean: ChannelValuesOption = None,
    std: ChannelValuesOption = None,
    transform_input: TransformInputOption = None,
    readout: Annotated[
        str | None, typer.Option(help="linear or knn: the head to fit on --data for a backbone.")
    ] = None,
    readout_images: Annotated[int, typer.Option(help="The limit on a readout's images of a class.")] = 100,
    prompts: Annotated[
        str | None, typer.Option(help="A CLIP model's prompts: imagenet (default), superclasses or a file.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a list with a record for each model.")
    ] = False,
    outputs: OutputsOption = None,
    decisions: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each model's decisions in Geirhos's format.")
    ] = None,
    out: OutOption = Path("results"),
) -> None:
    """Score networks and people on the cue-conflict stimuli, or on a benchmark."""
    from texbias.data.sources.observers import get_observer_path, write_observer
    from texbias.evaluation import evaluate
    from texbias.evaluation.model_resolver import CheckpointOptions

    class_names = classes.split(",") if classes else None
    checkpoint = CheckpointOptions(
        arch, resolution, class_names, mean, std, transform_input, readout, readout_images, prompts
    )
    # The human benchmark's directory is not an input as a whole: --decisions may add files to its raw-data/.
    inputs = list_scoring_inputs(
        [*models, prompts or ""], None if benchmark == "human" else stimuli, data, pairs
    )
    if benchmark:
        from texbias.cli import benchmark as view
        from texbias.evaluation.benchmarks import evaluate_benchmark
        from texbias.execution.ray_pool import RayPool

        options: dict[str, object] = {"--mapping": mapping, "--measure": measure, "--pairs": pairs}
        options |= {"--stimulus-layout": stimulus_layout, "--decisions": benchmark != "human" and decisions}
        _refuse_options(options, f"does not apply to --benchmark {benchmark}, which has a fixed protocol")
        guard = InputGuard(out, inputs + view.list_benchmark_inputs(models, stimuli, people or ()), people)
        check_outputs(outputs, guard)
        with RayPool(workers) as pool:
            result = evaluate_benchmark(
                models, benchmark, stimuli, people or (), datasets, data, layout, checkpoint, out, pool
            )
        (view.print_json if as_json else view.print_result)(result)
        view.write_result(result, outputs or [], decisions, guard)
        return
    _refuse_options({"--datasets": datasets, "--workers": workers}, "requires --benchmark")
    guard = InputGuard(out, inputs, people)
    check_outputs(outputs, guard)
    evaluation = evaluate(
        models,
        stimuli,
        "sum" if mapping is None else mapping,
        data,
        people or (),
        checkpoint,
        out,
        measure or (),
        pairs,
        stimulus_layout,
        layout,
    )
    if as_json:
        print(json.dumps(evaluation.to_records(), indent=2))
    else:
        if evaluation.observers:
            print_dataframe(evaluation.decision_table)
        if evaluation.human_consistency is not None:
            console.print(f"Error consistency between people: {evaluation.human_consistency:.3f}")
        if measure:
            _print_measures(evaluation.measure_table)
    write_outputs(evaluation, outputs or [], guard)
    if decisions:
        guard.check_output_paths(get_observer_path(observer, decisions) for observer in evaluation.observers)
        for observer in evaluation.observers:
            write_observer(observer, decisions.expanduser())


def _refuse_options(values: Mapping[str, object], reason: str) -> None:
    if option := next((option for option, value in values.items() if value), None):
        raise InputError(f"{option} {reason}.")


def _print_measures(table: pd.DataFrame) -> None:
    from texbias.analysis.formatting.labels import format_number
    from texbias.measures.registry import is_fraction_metric

    rows = []
    for metric, values in table.iterrows():
        if is_fraction_metric(metric):
            rows.append([f"{metric} (%)", *(format_number(value, True) for value in values)])
        else:
            cells = (
                f"{value:.0f}" if value.is_integer() else format_number(value, False) for value in values
            )
            rows.append([metric, *cells])
    console.print()
    print_table(["measure", *table.columns], rows)
