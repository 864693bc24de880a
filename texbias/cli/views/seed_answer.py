"""The answer of a sweep with `--seeds auto`."""

import pandas as pd

from texbias.analysis.formatting.labels import format_estimate
from texbias.analysis.stats.seed_allocation import SCORE_NAMES
from texbias.cli.views.console import console, format_count, print_table
from texbias.planning.seeds import SeedAllocator

_MAX_ROWS = 40


def print_seed_answer(allocator: SeedAllocator, cells: pd.DataFrame) -> None:
    """Print the selected cells, and then the others that may be in the answer."""
    settings, rows = allocator.settings, []
    seeds = "fresh seeds" if allocator.is_confirmation else "seeds"
    console.print(
        f"{cells.selected.sum():,} of {format_count(len(cells), 'cell')} {settings.describe_goal()}, "
        f"from {len(allocator.jobs):,} runs of a budget of {settings.budget:,}:",
        style="bold",
    )
    candidates = cells[cells.selected | (cells.probability >= 0.1)].sort_values(
        ["selected", "shape_bias" if settings.goal == "shape_bias" else "val_accuracy"], ascending=False
    )
    for cell in candidates.head(_MAX_ROWS).to_dict("records"):
        scores = [
            format_estimate(cell[name], cell[f"{name}_low"], cell[f"{name}_high"], percent=True)
            for name in SCORE_NAMES
        ]
        notes = [f"{cell[status]} {status}" for status in ("diverged", "pruned", "failed") if cell[status]]
        verdict = f"{'yes' if cell['selected'] else 'no'} ({min(cell['probability'], 0.99):.0%})"
        rows.append([cell["cell"], verdict, str(cell["finished"]), *scores, ", ".join(notes)])
    if not rows:
        console.print("No cell is likely to be in the answer. Check the accuracies against --min-accuracy.")
        return
    print_table(["cell", "in the answer", seeds, "accuracy %", "shape bias %", ""], rows)
    if len(candidates) > _MAX_ROWS:
        console.print(f"and {len(candidates) - _MAX_ROWS:,} more")
    console.print("The 95% intervals are over seeds, on these stimuli, and allow for the adaptive choice.")
    if cells.failed.any():
        console.print("The answer is provisional: a cell with a failed run got no further seeds.")
    elif cells.uncertain.any():
        error_count = cells.probability.mask(cells.selected, 1 - cells.probability).sum()
        console.print(
            f"Uncertain: {format_count(cells.uncertain.sum(), 'cell')}, of which {error_count:.1f} "
            "are expected to be misclassified. A larger --budget continues the sweep."
        )
    else:
        console.print("The answer is settled: more seeds are unlikely to change it.")
