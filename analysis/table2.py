"""Hermann & Kornblith's Table 2 from the crop sweep: random against center crops, at the best accuracy (C.5).

With labeling=imagenet, `task_accuracy` is top-1. A second table has the paired differences of the kept
checkpoints, which are the best ones with keep=best and otherwise the last.

python analysis/table2.py [--sweep NAME] [--out DIR]
"""

from pathlib import Path

from texbias.analysis.differences import compare_recipes
from texbias.analysis.papers.published import (
    PublishedValues,
    compute_recipe_means,
    merge_published,
    save_tables,
)
from texbias.analysis.recipes import group_recipes
from texbias.cli.answers import print_dataframe
from texbias.cli.views.console import OutOption, create_app, run_app
from texbias.errors import InputError
from texbias.tracking.details import read_results

FIELDS = ["labeling", "arch", "crop"]
METRICS = ["best_shape_bias", "best_shape_accuracy", "best_texture_accuracy", "best_task_accuracy"]
PUBLISHED: PublishedValues = {
    ("imagenet", "alexnet", "random"): (0.282, 0.164, 0.418, 0.564),
    ("imagenet", "alexnet", "center"): (0.375, 0.193, 0.321, 0.507),
    ("imagenet", "vgg16", "random"): (0.112, 0.076, 0.601, 0.718),
    ("imagenet", "vgg16", "center"): (0.158, 0.107, 0.571, 0.625),
    ("imagenet", "resnet50", "random"): (0.217, 0.122, 0.440, 0.763),
    ("imagenet", "resnet50", "center"): (0.259, 0.157, 0.449, 0.706),
    ("imagenet", "inception_resnet_v2", "random"): (0.231, 0.151, 0.502, 0.803),
    ("imagenet", "inception_resnet_v2", "center"): (0.279, 0.198, 0.512, 0.773),
}

app = create_app()


@app.command(help=__doc__)
def main(sweep: str = "crop", out: OutOption = Path("results")) -> None:
    results = read_results(sweep, out)
    recipes = group_recipes(results, where={"crop": ["random", "center"]})
    means = compute_recipe_means(recipes.all_runs, FIELDS, [*METRICS, "best_val_accuracy"])
    table = merge_published(means, FIELDS, METRICS, PUBLISHED, recipes.demo)
    print_dataframe(table)
    paths = save_tables(table, out, "table2")
    try:
        differences = compare_recipes(recipes, {"crop": "center"}, {"crop": "random"})
    except InputError as error:
        print(f"\nNo paired differences yet. {error}")
    else:
        print("\nCenter crops minus random crops, with 95% intervals:")
        print_dataframe(differences)
        paths += save_tables(differences, out, "table2_differences")
    print("", *paths, sep="\n")


if __name__ == "__main__":
    run_app(app)
