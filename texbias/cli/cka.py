"""`texbias cka`."""

from pathlib import Path
from typing import Annotated

import typer

from texbias.cli.answers import OutputsOption, check_outputs, write_outputs
from texbias.cli.evaluate import (
    ArchOption,
    ChannelValuesOption,
    LayoutOption,
    ResolutionOption,
    StimulusLayoutOption,
    TransformInputOption,
)
from texbias.cli.input_guard import InputGuard, list_scoring_inputs
from texbias.cli.views.console import OutOption, StimuliOption, build_figure_path


def plot_cka(
    a: Annotated[str, typer.Argument(metavar="A", help="The network of the x axis, named as for eval.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The network of the y axis, which may be A.")],
    data: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Use this dataset's validation images. Default: the stimuli."),
    ] = None,
    stimuli: StimuliOption = None,
    layer: Annotated[
        list[str] | None, typer.Option(help="A layer of either network; repeatable. Default: every block.")
    ] = None,
    batch_size: Annotated[int, typer.Option(help="The number of images in a minibatch.")] = 64,
    stimulus_layout: StimulusLayoutOption = None,
    layout: LayoutOption = None,
    arch: ArchOption = None,
    resolution: ResolutionOption = 224,
    mean: ChannelValuesOption = None,
    std: ChannelValuesOption = None,
    transform_input: TransformInputOption = None,
    outputs: OutputsOption = None,
    out: OutOption = Path("results"),
) -> None:
    """Plot the similarity (CKA) of each layer of one network to each layer of another."""
    from texbias.evaluation.model_resolver import CheckpointOptions
    from texbias.similarity import similarity

    guard = InputGuard(out, list_scoring_inputs([a, b], stimuli, data))
    check_outputs(outputs, guard)
    checkpoint = CheckpointOptions(arch, resolution, None, mean, std, transform_input)
    result = similarity(
        [(a, b)], data, stimuli, layer or (), batch_size, None, checkpoint, out, stimulus_layout, layout
    )
    write_outputs(result, outputs or [build_figure_path(out, f"cka-{a}-{b}")], guard)
