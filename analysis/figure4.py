"""Hermann & Kornblith's Figure 4 from the probes sweep: shape and texture decoded from each layer.

python analysis/figure4.py [--sweep NAME] [--out DIR]
"""

from pathlib import Path

from texbias.analysis.answer import save
from texbias.analysis.papers.probes import summarise_probes
from texbias.analysis.papers.published import PublishedValues
from texbias.cli.answers import print_dataframe
from texbias.cli.views.console import OutOption, create_app, run_app
from texbias.tracking.table import read_runs

# Section 4, of center-crop networks: shape, then texture.
PUBLISHED: PublishedValues = {("alexnet", "pool3"): (0.779, 0.656), ("resnet50", "pre-pool"): (0.662, 0.809)}
FINDINGS = "The paper gives later layers only as a figure: shape accuracy falls with depth. Chance is 6.25%."

app = create_app()


@app.command(help=__doc__)
def main(sweep: str = "probes", out: OutOption = Path("results")) -> None:
    probes = summarise_probes(read_runs(sweep, out), PUBLISHED)
    print_dataframe(probes.table)
    print("", FINDINGS, "", *save(probes, out / "figures" / "figure4.pdf"), sep="\n")


if __name__ == "__main__":
    run_app(app)
