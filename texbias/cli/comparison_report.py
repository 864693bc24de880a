"""The tables and the figure of a comparison of interventions."""

from pathlib import Path

from texbias.analysis.answer import save
from texbias.analysis.formatting.labels import DEMO_WARNING
from texbias.analysis.papers.interventions import NOTES, compare_interventions
from texbias.analysis.papers.published import save_tables
from texbias.cli.answers import print_dataframe
from texbias.cli.views.console import build_figure_path, console
from texbias.io.files import sanitize_file_name
from texbias.tracking.details import add_decisions
from texbias.tracking.table import read_runs


def report_comparison(sweep: str, output_directory: Path) -> None:
    runs = read_runs(sweep, output_directory)
    effects = compare_interventions(add_decisions([runs], output_directory), runs)
    print_dataframe(effects.tables["scores"])
    print_dataframe(effects.main_table)
    paths = save_tables(effects.main_table, output_directory, sanitize_file_name(sweep))
    paths += save(effects, build_figure_path(output_directory, sweep, "pdf"))
    warnings = filter(None, [effects.outdated_note, DEMO_WARNING * effects.demo])
    console.print("", NOTES, *warnings, "", *map(str, paths), sep="\n")
