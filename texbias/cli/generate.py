"""`texbias generate`: the datasets of Hermann & Kornblith 3 that are generated rather than downloaded."""

from pathlib import Path
from typing import Annotated

import typer

from texbias.cli.views.console import console, create_app

app = create_app("Generate a dataset in which each image has a shape class and a texture class.")

OutputOption = Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The directory to create.")]
ResolutionOption = Annotated[int, typer.Option(help="The width and height of an image, in pixels.")]
SeedOption = Annotated[int, typer.Option(min=0)]


@app.command("navon")
def generate_navon_dataset(
    output: OutputOption,
    resolution: ResolutionOption = 224,
    seed: SeedOption = 0,
) -> None:
    """Draw large letters that are made of small ones."""
    from texbias.synthetic.navon import generate_navon

    console.print(f"Wrote {generate_navon(output, resolution, seed):,} Navon figures into {output}")


@app.command("corruptions")
def generate_corruptions_dataset(
    source: Annotated[Path, typer.Argument(help="A dataset directory or a pack.")],
    output: OutputOption,
    classes: Annotated[int, typer.Option(help="The maximum. 95 classes give five versions of 19.")] = 95,
    images_per_class: Annotated[int, typer.Option(help="The maximum.")] = 50,
    resolution: ResolutionOption = 224,
    seed: SeedOption = 0,
    workers: Annotated[int | None, typer.Option(min=1, help="Default: one for each core.")] = None,
) -> None:
    """Apply ImageNet-C's 19 corruptions at 5 severities to a dataset's validation images."""
    from texbias.synthetic.corruptions import generate_corruptions

    count = generate_corruptions(source, output, classes, images_per_class, resolution, seed, workers)
    console.print(f"Wrote {count:,} corrupted images into {output}")
