"""The worked example of docs/analysis.md: lr, lr × wd and crop on Tiny ImageNet.

texbias run analysis/tiny_imagenet.yaml --data TINY_IMAGENET
python analysis/tiny_imagenet.py [--sweep NAME] [--out DIR]
"""

from pathlib import Path

from texbias.analysis.answer import save
from texbias.analysis.differences import compare_recipes
from texbias.analysis.effects import estimate_effects
from texbias.analysis.heatmap import heatmap_cells
from texbias.analysis.recipes import group_recipes
from texbias.analysis.tradeoff import tradeoff
from texbias.cli.answers import print_dataframe
from texbias.cli.views.console import OutOption, create_app, run_app
from texbias.tracking.details import read_results

app = create_app()


@app.command(help=__doc__)
def main(sweep: str = "tiny_imagenet", out: OutOption = Path("results")) -> None:
    results, figure_directory = read_results(sweep, out), out / "figures"
    recipes = group_recipes(results)
    tradeoff_result = tradeoff(recipes)
    save(
        heatmap_cells(results, "lr", "lr_wd", by=["crop"]),
        figure_directory / "tiny_imagenet_heatmap.png",
    )
    save(tradeoff_result, figure_directory / "tiny_imagenet_tradeoff.png")
    save(estimate_effects(recipes), figure_directory / "tiny_imagenet_effects.png")
    print(*tradeoff_result.describe_selections(), "", "Center crops minus random crops:", sep="\n")
    print_dataframe(compare_recipes(recipes, {"crop": "center"}, {"crop": "random"}))
    print(f"The figures are in {figure_directory}")


if __name__ == "__main__":
    run_app(app)
