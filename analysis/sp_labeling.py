"""The table of labeling schemes, and Figure 1 of the supplement to "Shape prior is not all you need".

python analysis/sp_labeling.py [--sweep NAME] [--data set1=PATH] [--out DIR]
"""

from pathlib import Path

from texbias.analysis.formatting.export import save_table
from texbias.analysis.papers.scheme_pairs import pair_schemes
from texbias.analysis.papers.schemes import FOOTNOTE, build_scheme_table, format_scheme_tables
from texbias.analysis.stats.cells import select_runs
from texbias.cli.answers import WhereOption, print_dataframe
from texbias.cli.scheme_figures import DataOption, resolve_dataset_paths, save_cka_figures
from texbias.cli.views.console import OutOption, build_figure_path, create_app, run_app
from texbias.config.grid import parse_assignments
from texbias.tracking.table import read_runs

app = create_app()


@app.command(help=__doc__)
def main(
    sweep: str = "labeling",
    data: DataOption = None,
    where: WhereOption = None,
    out: OutOption = Path("results"),
) -> None:
    runs = select_runs(read_runs(sweep, out), parse_assignments(where or []))
    table, dataset_paths = build_scheme_table(runs), resolve_dataset_paths(runs, data, out)
    paths = [save_table(table, build_figure_path(out, sweep, "schemes.csv"))]
    for name, text_table in format_scheme_tables(table).items():
        print_dataframe(text_table)
        print()
        paths.append(save_table(text_table, build_figure_path(out, sweep, f"{name}.tex")))
    print(FOOTNOTE, *paths, sep="\n")
    for path in save_cka_figures(runs, pair_schemes, dataset_paths, out):
        print(path)


if __name__ == "__main__":
    run_app(app)
