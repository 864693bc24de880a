"""Hermann & Kornblith's Tables 1, B.1 and B.2: shape bias by training objective.

With untrained controls in the sweep, a fourth table has what each objective adds to a readout's accuracy.

python sweeps/objectives.py --data IMAGENET
python analysis/table1.py [--sweep NAME] [--out DIR]
"""

from pathlib import Path

import pandas as pd

from texbias.analysis.formatting.labels import DEMO_WARNING
from texbias.analysis.papers.control import compare_with_controls
from texbias.analysis.papers.published import compute_recipe_means, merge_published, save_tables
from texbias.cli.answers import print_dataframe
from texbias.cli.views.console import OutOption, console, create_app, run_app
from texbias.tracking.table import read_runs

FIELDS, RESNET = ["arch", "readout", "objective"], "timm:resnetv2_50"

# On ImageNet, task_accuracy is the paper's top-1 accuracy.
SCORES = ["shape_bias", "shape_accuracy", "texture_accuracy", "task_accuracy"]
PUBLISHED = {
    ("alexnet", "mlp", "supervised"): (0.298, 0.175, 0.412, 0.570),
    ("alexnet", "mlp", "rotation"): (0.470, 0.216, 0.243, 0.448),
    ("alexnet", "mlp", "exemplar"): (0.299, 0.126, 0.295, 0.372),
    ("alexnet", "linear", "supervised"): (0.332, 0.182, 0.365, 0.531),
    ("alexnet", "linear", "rotation"): (0.511, 0.206, 0.197, 0.366),
    ("alexnet", "linear", "exemplar"): (0.317, 0.127, 0.274, 0.325),
    (RESNET, "linear", "supervised"): (0.219, 0.135, 0.482, 0.758),
    (RESNET, "linear", "rotation"): (0.323, 0.142, 0.298, 0.444),
    (RESNET, "linear", "exemplar"): (0.144, 0.075, 0.447, 0.418),
    (RESNET, "linear", "bigbigan"): (0.319, 0.177, 0.377, 0.554),
}

VOTES = [f"neighbour_{vote}" for vote in ("shape_match", "texture_match", "both_match", "other")]
PUBLISHED_VOTES = {
    ("alexnet", "mlp", "supervised"): (0.102, 0.126, 0.014, 0.758),
    ("alexnet", "mlp", "rotation"): (0.134, 0.102, 0.018, 0.747),
    ("alexnet", "mlp", "exemplar"): (0.036, 0.306, 0.016, 0.643),
    (RESNET, "linear", "supervised"): (0.043, 0.605, 0.022, 0.330),
    (RESNET, "linear", "rotation"): (0.033, 0.427, 0.010, 0.530),
    (RESNET, "linear", "exemplar"): (0.003, 0.408, 0.003, 0.586),
    (RESNET, "linear", "bigbigan"): (0.159, 0.349, 0.046, 0.446),
}

app = create_app()


def build_tables(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    # A readout is always supervised, so the objective that matters is its backbone's.
    parent_objective = runs.reindex(columns=["init.objective"])["init.objective"]
    init_label = runs.init.replace("none", "untrained")
    runs = runs.assign(objective=parent_objective.where(runs.init == "parent", init_label))
    for vote in VOTES:
        layers = runs.reindex(columns=[f"{vote}/{layer}" for layer in ("pool3", "features")])
        runs[vote] = layers.bfill(axis=1).iloc[:, 0]
    scores, votes = (
        merge_published(
            compute_recipe_means(runs, FIELDS, metrics), FIELDS, metrics, published, runs.attrs["demo"]
        )
        for metrics, published in ((SCORES, PUBLISHED), (VOTES, PUBLISHED_VOTES))
    )
    mlp_archs = scores.arch[scores.readout == "mlp"]
    main_tables = [
        table[~(table.arch.isin(mlp_archs) & (table.readout == "linear"))] for table in (scores, votes)
    ]
    tables = {
        "table1": main_tables[0],
        "table_b1": scores[scores.arch.isin(mlp_archs)],
        "table_b2": main_tables[1],
    }
    gains = compare_with_controls(runs, FIELDS)
    return tables | ({} if gains.empty else {"table1_control": gains})


@app.command(help=__doc__)
def main(sweep: str = "objectives", out: OutOption = Path("results")) -> None:
    runs = read_runs(sweep, out)
    for name, table in build_tables(runs).items():
        print_dataframe(table)
        console.print(*save_tables(table, out, name), "", sep="\n")
    if runs.attrs["demo"]:
        console.print(DEMO_WARNING)


if __name__ == "__main__":
    run_app(app)
