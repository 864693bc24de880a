"""Hermann & Kornblith's Figure 5 from the architectures sweep, and the networks of their 6.2 and 6.3.

It accepts any sweep of five or more recipes. With labeling=imagenet, accuracy is top-1, or `task_accuracy`.

python analysis/figure5.py [--sweep NAME] [--out DIR]
"""

from pathlib import Path

from texbias.analysis.answer import save
from texbias.analysis.correlation import compute_correlations
from texbias.analysis.papers.published import (
    PublishedValues,
    compute_recipe_means,
    merge_published,
    save_tables,
)
from texbias.analysis.papers.top1 import build_arch_filter, has_top1
from texbias.analysis.recipes import group_recipes
from texbias.cli.answers import print_dataframe
from texbias.cli.views.console import OutOption, create_app, run_app
from texbias.errors import InputError
from texbias.tracking.details import read_results

FIELDS = ["labeling", "arch"]
METRICS = ["shape_bias", "shape_accuracy", "texture_accuracy", "task_accuracy"]
PUBLISHED: PublishedValues = {
    ("imagenet", "cornet_z"): (0.149, 0.092, 0.522, None),
    ("imagenet", "cornet_r"): (0.367, 0.196, 0.338, None),
    ("imagenet", "cornet_s"): (0.203, 0.133, 0.519, None),
    ("imagenet", "resnet50_attention"): (0.202, 0.128, 0.507, None),
    ("imagenet", "resnet50"): (0.232, 0.144, 0.477, None),
    ("imagenet", "inception_resnet_v2"): (0.231, 0.151, 0.502, 0.803),
}
FINDINGS = """The paper's CORnets are their authors' weights (6.2), its ResNet-50 is the attention model's
baseline (6.3), and its Inception-ResNet v2 is from Table 2. Over its 16 networks, shape bias and
shape accuracy rise with top-1 accuracy, and texture accuracy has no significant relation to it (6.1)."""

# The paper fits its lines only to standard, accurate networks.
EXCLUDED_ARCHS = {"cornet_z", "cornet_r", "cornet_s", "resnet50_attention", "bagnet17"}

app = create_app()


@app.command(help=__doc__)
def main(sweep: str = "architectures", out: OutOption = Path("results")) -> None:
    results = read_results(sweep, out)
    runs = results.runs
    means = compute_recipe_means(runs, FIELDS, METRICS)
    table = merge_published(means, FIELDS, METRICS, PUBLISHED, runs.attrs["demo"])
    print_dataframe(table)
    print("", FINDINGS, "", *save_tables(table, out, "figure5_networks"), sep="\n")

    accuracy_metric, min_accuracy = "val_accuracy", None
    if has_top1(runs):
        # The default mask is relative to the best accuracy, and would hide the range that the lines span.
        accuracy_metric, min_accuracy = "task_accuracy", min(1, 2 / runs.classes.min())
    recipes = group_recipes(results, build_arch_filter(runs, set(runs.arch) - EXCLUDED_ARCHS), min_accuracy)
    try:
        correlations = compute_correlations(recipes, accuracy_metric)
    except InputError as error:
        print(f"No figure yet. {error}")
        return
    print(*save(correlations, out / "figures" / "figure5.pdf"), "", sep="\n")
    print_dataframe(correlations.fits)


if __name__ == "__main__":
    run_app(app)
