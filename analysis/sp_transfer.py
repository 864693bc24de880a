"""Table 1 and Figure 4 of the supplement to "Shape prior is not all you need".

python analysis/sp_transfer.py [--sweep NAME] [--data cifar100=PATH] [--out DIR]
"""

from pathlib import Path

from texbias.analysis.formatting.export import save_table
from texbias.analysis.papers.scheme_pairs import pair_with_parents
from texbias.analysis.papers.transfer import build_transfer_table, format_transfer_table
from texbias.analysis.stats.cells import select_runs
from texbias.cli.answers import WhereOption, print_dataframe
from texbias.cli.scheme_figures import DataOption, resolve_dataset_paths, save_cka_figures
from texbias.cli.views.console import OutOption, build_figure_path, create_app, run_app
from texbias.config.grid import parse_assignments
from texbias.tracking.table import read_runs

WARNING = (
    "The paper's numbers are not comparable: "
    "its code computes F1 per batch and selects checkpoints on the test set."
)

# By downstream task, downstream data and pretraining scheme: accuracy and F1 for stylized sets 1, 2 and 3.
TABLE_1 = {
    ("shape", "cifar100", "shape"): (0.4179, 0.5652, 0.4230, 0.5710, 0.4127, 0.5690),
    ("shape", "cifar100", "texture"): (0.3915, 0.5394, 0.3903, 0.5379, 0.3917, 0.5386),
    ("shape", "cifar100", "granular"): (0.3921, 0.5393, 0.3939, 0.5397, 0.3916, 0.5369),
    ("shape", "svhn", "shape"): (0.8825, 0.8823, 0.8828, 0.8826, 0.8834, 0.8832),
    ("shape", "svhn", "texture"): (0.8797, 0.8794, 0.8785, 0.8784, 0.8801, 0.8799),
    ("shape", "svhn", "granular"): (0.8628, 0.8625, 0.8683, 0.8679, 0.8671, 0.8667),
    ("texture", "cifar100", "shape"): (0.9185, 0.9523, 0.9163, 0.9526, 0.9474, 0.9714),
    ("texture", "cifar100", "texture"): (0.9805, 0.9896, 0.9731, 0.9857, 0.9757, 0.9871),
    ("texture", "cifar100", "granular"): (0.9479, 0.9719, 0.9505, 0.9731, 0.9463, 0.9696),
    ("texture", "svhn", "shape"): (0.8774, 0.9322, 0.8657, 0.9266, 0.8611, 0.9231),
    ("texture", "svhn", "texture"): (0.9475, 0.9727, 0.9151, 0.9551, 0.8833, 0.9374),
    ("texture", "svhn", "granular"): (0.9220, 0.9585, 0.9101, 0.9521, 0.9302, 0.9632),
    ("granular", "cifar100", "shape"): (0.1536, 0.2504, 0.1458, 0.2425, 0.1540, 0.2305),
    ("granular", "cifar100", "texture"): (0.1509, 0.2475, 0.1356, 0.2236, 0.1164, 0.2016),
    ("granular", "cifar100", "granular"): (0.1283, 0.2154, 0.1263, 0.2369, 0.1358, 0.2223),
    ("granular", "svhn", "shape"): (0.6558, 0.7363, 0.6436, 0.7218, 0.6642, 0.7441),
    ("granular", "svhn", "texture"): (0.6494, 0.7350, 0.6295, 0.7187, 0.6334, 0.7268),
    ("granular", "svhn", "granular"): (0.6489, 0.7207, 0.6438, 0.7231, 0.6791, 0.7564),
}
PUBLISHED = {
    (*row, f"set{n + 1}"): scores[2 * n : 2 * n + 2] for row, scores in TABLE_1.items() for n in range(3)
}

app = create_app()


@app.command(help=__doc__)
def main(
    sweep: str = "transfer",
    data: DataOption = None,
    where: WhereOption = None,
    out: OutOption = Path("results"),
) -> None:
    runs = select_runs(read_runs(sweep, out), parse_assignments(where or []))
    table, dataset_paths = build_transfer_table(runs, PUBLISHED), resolve_dataset_paths(runs, data, out)
    print_dataframe(text_table := format_transfer_table(table))
    print(f"\nMean ± SD over seeds. {WARNING}")
    print(save_table(table, build_figure_path(out, sweep, "table1.csv")))
    print(save_table(text_table, build_figure_path(out, sweep, "table1.tex")))
    for path in save_cka_figures(runs, pair_with_parents, dataset_paths, out):
        print(path)


if __name__ == "__main__":
    run_app(app)
