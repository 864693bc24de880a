"""Sweeps with the 1,000-way head of Hermann & Kornblith 6 and 7.1, whose accuracy is ImageNet's top-1."""

from collections.abc import Collection

import pandas as pd


def has_top1(runs: pd.DataFrame) -> bool:
    """Return whether `task_accuracy` is top-1. `val_accuracy` is over the 16 superclasses, and is higher."""
    return bool((runs.labeling == "imagenet").all())


def build_arch_filter(
    runs: pd.DataFrame, paper_archs: Collection[str], selected_archs: list[str] | None = None
) -> dict[str, list[str]]:
    """Return a `where` for `selected_archs`, or else for `paper_archs` if the sweep has top-1 runs of any."""
    if selected_archs:
        return {"arch": selected_archs}
    finished_archs = sorted(set(runs.arch[runs.status == "finished"]).intersection(paper_archs))
    return {"arch": finished_archs} if finished_archs and has_top1(runs) else {}
