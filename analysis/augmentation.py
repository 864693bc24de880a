"""The effects of minimum crop area, colour distortion, blur and noise, from the augmentation sweep.

The figure has each axis's effect, and a table has every recipe.

python analysis/augmentation.py [--sweep NAME] [--out DIR]
"""

from dataclasses import replace
from pathlib import Path

from texbias.analysis.answer import save
from texbias.analysis.effects import estimate_effects
from texbias.analysis.papers.published import compute_recipe_means, save_tables
from texbias.analysis.recipes import group_recipes
from texbias.analysis.stats.cells import MAIN_METRICS
from texbias.cli.answers import print_dataframe
from texbias.cli.views.console import OutOption, create_app, run_app
from texbias.tracking.details import read_results

FIELDS = ["min_area", "colour", "blur", "noise"]
FINDINGS = """Hermann & Kornblith (2019) have no such experiment, so there are no published numbers here.
In their 7.1, center crops raise shape bias. Their 2020 version finds that the three distortions do."""

app = create_app()


@app.command(help=__doc__)
def main(sweep: str = "augmentation", out: OutOption = Path("results")) -> None:
    recipes = group_recipes(read_results(sweep, out))
    table = compute_recipe_means(recipes.all_runs, FIELDS, [*MAIN_METRICS, "shape_hits", "texture_hits"])
    table.insert(0, "source", "demo" if recipes.demo else "sweep")
    print_dataframe(table)
    paths = save_tables(table, out, "augmentation")
    if recipes.fields:
        effects = estimate_effects(recipes)
        # The paper_ columns use the paper's method, and would be mistaken for its published values.
        effects = replace(effects, log_odds=effects.log_odds.filter(regex="^(?!paper_)"))
        print(f"\nEffects on shape bias, as log odds with 95% intervals. {recipes.mask_note}.")
        print_dataframe(effects.log_odds[effects.log_odds.metric == "shape_bias"])
        paths += save(effects, out / "figures" / "augmentation.pdf")
    else:
        print("\nNo figure yet: the finished runs differ only in their seed.")
    print("", FINDINGS, "", *paths, sep="\n")


if __name__ == "__main__":
    run_app(app)
