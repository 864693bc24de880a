"""Hermann & Kornblith's Figure 6 from the lr_wd sweep, masked at their 70% accuracy.

python analysis/figure6.py [--sweep NAME] [--out DIR]
"""

from pathlib import Path

from texbias.analysis.answer import save
from texbias.analysis.heatmap import heatmap_cells
from texbias.cli.views.console import OutOption, create_app, run_app
from texbias.tracking.details import read_available_results

app = create_app()


@app.command(help=__doc__)
def main(sweep: str = "lr_wd", out: OutOption = Path("results")) -> None:
    path = out / "figures" / "figure6.pdf"
    save(heatmap_cells(read_available_results(sweep, out), x="lr", y="lr_wd", min_accuracy=0.7), path)
    print(path)


if __name__ == "__main__":
    run_app(app)
