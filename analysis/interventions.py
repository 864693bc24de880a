"""Each intervention's paired change in shape bias and top-1 accuracy, its cost, and the published values.

The sweep prints them when it ends. This script reads them at any time:

python analysis/interventions.py [--sweep NAME] [--out DIR]
"""

from pathlib import Path

from texbias.cli.comparison_report import report_comparison
from texbias.cli.views.console import OutOption, create_app, run_app

app = create_app()


@app.command(help=__doc__)
def main(sweep: str = "interventions", out: OutOption = Path("results")) -> None:
    report_comparison(sweep, out)


if __name__ == "__main__":
    run_app(app)
