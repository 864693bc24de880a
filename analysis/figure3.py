"""Hermann & Kornblith's Figure 3 from the learning sweep: data efficiency above learning dynamics.

python analysis/figure3.py [--sweep NAME] [--out DIR]
"""

from functools import partial
from pathlib import Path

from texbias.analysis.answer import save
from texbias.analysis.papers.learning import analyse_learning
from texbias.cli.answers import print_dataframe
from texbias.cli.views.console import OutOption, create_app, run_app
from texbias.tracking.details import read_curves
from texbias.tracking.table import read_runs

FINDINGS = """The paper gives these results only as a figure. It finds (section 3):
- AlexNet and ResNet-50 learn shape at least as readily as texture, on all three datasets.
- On the cue-conflict stimuli, both end substantially higher on shape.
- AlexNet mostly needs less data for shape, and on the stimuli and Navon figures it learns shape sooner.
- 5% of ImageNet-C is already too much data to distinguish the tasks."""

app = create_app()


@app.command(help=__doc__)
def main(sweep: str = "learning", out: OutOption = Path("results")) -> None:
    learning = analyse_learning(read_runs(sweep, out), partial(read_curves, output_directory=out))
    print_dataframe(learning.tables["efficiency"])
    print("", FINDINGS, "", *save(learning, out / "figures" / "figure3.pdf"), sep="\n")


if __name__ == "__main__":
    run_app(app)
