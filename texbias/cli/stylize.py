"""`texbias stylize` and `texbias train-decoder`."""

from pathlib import Path
from typing import Annotated

import typer

from texbias.cli.views.console import console
from texbias.config.fields import parse_field
from texbias.errors import InputError
from texbias.stylize.settings import DEFAULT_ENCODER, DecoderTrainingConfig

SourceArgument = Annotated[Path, typer.Argument(help="A dataset directory or a pack.")]
SeedOption = Annotated[int, typer.Option(help="Seeds every random choice.")]


def stylize_images(
    source: SourceArgument,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The directory to create.")],
    styles: Annotated[Path | None, typer.Option(metavar="DIR", help="A directory of paintings.")] = None,
    conflict: Annotated[
        bool, typer.Option("--conflict", help="Generate cue-conflict stimuli from the validation images.")
    ] = False,
    decoder: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From train-decoder, or the published decoder.pth.")
    ] = None,
    encoder: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The published vgg_normalised.pth.")
    ] = None,
    seed: SeedOption = 0,
    alpha: Annotated[float, typer.Option(help="The style's strength, from 0 to 1.")] = 1.0,
    images_per_class: Annotated[
        str, typer.Option(metavar="N|all", help="The maximum, for training images.")
    ] = "all",
    labeling: Annotated[
        str, typer.Option(help="imagenet also includes the synsets outside the superclasses.")
    ] = "superclass",
    style_classes: Annotated[
        str,
        typer.Option(
            metavar="one|folders|images",
            help="One stylized copy in all, or one for each subdirectory or each image of --styles.",
        ),
    ] = "one",
    natural: Annotated[bool, typer.Option(help="Keep the natural images beside their copies.")] = True,
    count: Annotated[
        int | None, typer.Option(help="The approximate number of stimuli. Default: 1200.")
    ] = None,
    size: Annotated[
        int | None, typer.Option(help="Smaller images are stylized at this size. Default: 128 at relu4_1.")
    ] = None,
    style_size: Annotated[
        int | None, typer.Option(help="The size of the paintings. Default: as in the decoder's training.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(help="Default: chosen by the image size.")] = None,
) -> None:
    """Stylize a dataset's images with AdaIN, using paintings or images of its other classes as styles."""
    if conflict == (styles is not None):
        raise InputError("Specify either --styles DIR, for a stylized dataset, or --conflict, for stimuli.")
    dataset_options = {
        "--images-per-class": images_per_class != "all",
        "--labeling": labeling != "superclass",
        "--style-classes": style_classes != "one",
        "--no-natural": not natural,
        "--style-size": style_size is not None,
    }
    for option, is_given in (dataset_options if conflict else {"--count": count is not None}).items():
        if is_given:
            raise InputError(f"{option} does not go with {'--conflict' if conflict else '--styles'}.")

    from texbias.data.sampling.notes import describe_unmapped_classes
    from texbias.data.sampling.subset import uses_all_classes
    from texbias.data.sources.layouts import open_source
    from texbias.stylize import dataset
    from texbias.stylize.conflict import DEFAULT_STIMULUS_COUNT, make_stimuli
    from texbias.stylize.transfer import Stylizer

    stylizer = Stylizer(decoder, encoder, alpha, size, batch_size)
    if styles is None:
        count = DEFAULT_STIMULUS_COUNT if count is None else count
        rows = make_stimuli(source, output, stylizer, seed=seed, count=count)
        class_count = len({row.class_name for row in rows})
        console.print(f"{output} has {len(rows):,} stimuli of {class_count:,} classes.")
        return
    every_class = uses_all_classes(parse_field("labeling", labeling))
    for note in describe_unmapped_classes(open_source(source.expanduser()), every_class):
        console.print(f"{source}: {note}")
    rows = dataset.stylize(
        source,
        styles,
        output,
        stylizer,
        seed=seed,
        images_per_class=images_per_class,
        every_class=every_class,
        style_classes=style_classes,
        natural=natural,
        style_size=style_size,
    )
    natural_count = sum(not row.style_image for row in rows)
    console.print(
        f"{output} has {len(rows) - natural_count:,} stylized and {natural_count:,} natural images."
    )


def train_decoder(
    source: SourceArgument,
    styles: Annotated[Path, typer.Option(metavar="DIR", help="A directory of paintings.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The file to create.")],
    encoder: Annotated[
        str, typer.Option(help="A VGG as timm:NAME or torchvision:NAME, or the file vgg_normalised.pth.")
    ] = DEFAULT_ENCODER,
    layer: Annotated[str, typer.Option(help="relu2_1, relu3_1 or relu4_1.")] = DecoderTrainingConfig.layer,
    width: Annotated[
        float, typer.Option(help="The fraction of the encoder's channels.")
    ] = DecoderTrainingConfig.width,
    size: Annotated[
        int, typer.Option(help="Images are downscaled to this size before the crop.")
    ] = DecoderTrainingConfig.size,
    crop: int = DecoderTrainingConfig.crop,
    batch_size: int = DecoderTrainingConfig.batch_size,
    steps: int = DecoderTrainingConfig.steps,
    lr: float = DecoderTrainingConfig.lr,
    style_weight: float = DecoderTrainingConfig.style_weight,
    pixel_weight: Annotated[
        float, typer.Option(help="The weight of the distance to the content image in the style's colours.")
    ] = DecoderTrainingConfig.pixel_weight,
    reconstruction_steps: Annotated[
        int, typer.Option(help="Steps of inverting the encoder, before --steps.")
    ] = DecoderTrainingConfig.reconstruction_steps,
    seed: SeedOption = DecoderTrainingConfig.seed,
) -> None:
    """Train a decoder for `texbias stylize` on a pretrained VGG. The defaults need a GPU."""
    from texbias.stylize.train import train_decoder as train

    config = DecoderTrainingConfig(
        layer=layer,
        width=width,
        size=size,
        crop=crop,
        batch_size=batch_size,
        steps=steps,
        lr=lr,
        style_weight=style_weight,
        pixel_weight=pixel_weight,
        reconstruction_steps=reconstruction_steps,
        seed=seed,
    )
    train(source, styles, output, encoder, config)
    console.print(f"The decoder is ready: texbias stylize … --decoder {output}")
