"""Hermann & Kornblith's Figure A.3 from the crop sweep: the scores of each class, beside people's.

It draws up to six recipes: by default the paper's AlexNet, VGG-16 and ResNet-50. The paper gives these scores
only as a figure.

python analysis/figure_a3.py [--sweep NAME] [--out DIR] [--arch NAME]...
"""

from pathlib import Path
from typing import Annotated

import typer

from texbias.analysis.answer import save
from texbias.analysis.classes import compute_class_scores
from texbias.analysis.papers.top1 import build_arch_filter
from texbias.analysis.recipes import group_recipes
from texbias.cli.answers import print_dataframe
from texbias.cli.views.console import OutOption, create_app, run_app
from texbias.tracking.details import read_results

app = create_app()


@app.command(help=__doc__)
def main(
    sweep: str = "crop",
    out: OutOption = Path("results"),
    arch: Annotated[list[str] | None, typer.Option(help="A network to draw, instead of the paper's.")] = None,
) -> None:
    results = read_results(sweep, out)
    where = build_arch_filter(results.runs, ["alexnet", "vgg16", "resnet50"], arch)
    classes = compute_class_scores(group_recipes(results, where))
    print_dataframe(classes.table)
    print("", *save(classes, out / "figures" / "figure_a3.pdf"), sep="\n")


if __name__ == "__main__":
    run_app(app)
