"""Hermann & Kornblith's Figure A.2 from the crop sweep: random against center crops, over training.

It draws Inception-ResNet v2 once that has finished. A table has the epoch at which each score peaks.

python analysis/figure_a2.py [--sweep NAME] [--out DIR] [--arch NAME]...
"""

from pathlib import Path
from typing import Annotated

import typer

from texbias.analysis.answer import save
from texbias.analysis.curves import aggregate_curves
from texbias.analysis.papers.peaks import add_peak_epochs
from texbias.analysis.papers.published import (
    PublishedValues,
    compute_recipe_means,
    merge_published,
    save_tables,
)
from texbias.analysis.papers.top1 import build_arch_filter, has_top1
from texbias.analysis.recipes import group_recipes
from texbias.analysis.stats.cells import MAIN_METRICS
from texbias.cli.answers import print_dataframe
from texbias.cli.views.console import OutOption, create_app, run_app
from texbias.tracking.details import read_results

FIELDS = ["labeling", "arch", "crop"]
PEAK_METRICS = ["texture_accuracy", "shape_accuracy", "task_accuracy"]
METRICS = [*(f"{metric}_peak_epoch" for metric in PEAK_METRICS), "best_task_accuracy"]

# Section 7.1 and appendix C.5.
PUBLISHED: PublishedValues = {
    ("imagenet", "inception_resnet_v2", "random"): (8, 50, 122, 0.803),
    ("imagenet", "inception_resnet_v2", "center"): (6, 48, 58, 0.773),
}

app = create_app()


@app.command(help=__doc__)
def main(
    sweep: str = "crop",
    out: OutOption = Path("results"),
    arch: Annotated[list[str] | None, typer.Option(help="A network to draw, instead of the paper's.")] = None,
) -> None:
    results = read_results(sweep, out)
    where = build_arch_filter(results.runs, ["inception_resnet_v2"], arch)
    recipes = group_recipes(results, where)
    means = compute_recipe_means(add_peak_epochs(recipes, PEAK_METRICS), FIELDS, METRICS)
    table = merge_published(means, FIELDS, METRICS, PUBLISHED, recipes.demo)
    print_dataframe(table)
    curve_metrics = ("task_accuracy", *MAIN_METRICS) if has_top1(recipes.runs) else MAIN_METRICS
    curves = aggregate_curves(recipes, curve_metrics)
    paths = save(curves, out / "figures" / "figure_a2.pdf") + save_tables(table, out, "figure_a2_peaks")
    print("", *paths, sep="\n")


if __name__ == "__main__":
    run_app(app)
