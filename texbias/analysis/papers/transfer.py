"""Table 1 of "Shape prior is not all you need": each scheme's network, fine-tuned on other data."""

import numpy as np
import pandas as pd

from texbias.analysis.formatting.export import format_columns
from texbias.analysis.papers.published import PublishedValues, compute_recipe_means, merge_published
from texbias.analysis.papers.schemes import TASKS, sort_by_scheme
from texbias.errors import InputError

# The downstream task and dataset, and the parent's scheme and dataset.
FIELDS = ["labeling", "data", "init.labeling", "init.data"]
METRICS = ["task_accuracy", "task_f1"]


def build_transfer_table(runs: pd.DataFrame, published: PublishedValues) -> pd.DataFrame:
    """Score each run on the task that it was fine-tuned for. `published` is keyed by `FIELDS`."""
    if not set(FIELDS) <= set(runs):
        raise InputError(f"No run of {runs.attrs['name']} that starts from a parent has begun.")
    runs = runs[runs.labeling.isin(TASKS) & (runs.init == "parent")]
    task_masks = [runs.labeling == task for task in TASKS]
    runs = runs.assign(task_f1=np.select(task_masks, [runs[f"{task}_task_f1"] for task in TASKS], np.nan))
    means = compute_recipe_means(runs, FIELDS, METRICS)
    table = merge_published(means, FIELDS, METRICS, published, runs.attrs["demo"])
    return sort_by_scheme(table, FIELDS)


def format_transfer_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return text in the paper's layout, with a group of columns for each parent dataset that has runs."""
    table = table[table.source != "paper"].dropna(axis=1, how="all").reset_index(drop=True)
    keys = [name for name in table.loc[:, :"runs"] if name not in ("init.data", "runs")]
    text = pd.DataFrame(format_columns(table)).rename(columns=lambda name: name.replace("task_", ""))
    rows = text[keys].drop_duplicates()
    for name, dataset_rows in text.groupby("init.data"):
        scores = dataset_rows.drop(columns="init.data").set_index(keys).add_prefix(f"{name} ")
        rows = rows.merge(scores.reset_index(), how="left", on=keys)
    return rows.fillna("-")
