"""Figures 3 and 4, from synthetic run tables."""

import numpy as np
import pandas as pd
import pytest

from tests.analysis.simulated import make_grid_settings, simulate_sweep
from texbias import InputError
from texbias.analysis.answer import draw_figure
from texbias.analysis.papers.learning import analyse_learning
from texbias.analysis.papers.probes import summarise_probes
from texbias.cli.views.summary import print_recipe_table


def make_learning_runs(**axes):
    """Split N has N + 1 batches an epoch. Accuracy peaks in epoch 2 of 3."""
    axes = {"labeling": ["shape", "texture"], "train_fraction": [0.5, 1], "split": range(3)} | axes
    runs = simulate_sweep(make_grid_settings(**axes, epochs=[3])).runs
    best = 0.6 * runs.train_fraction + 0.2 * (runs.labeling == "shape") + 0.01 * runs.split
    return runs.assign(best_task_accuracy=best, training_images=256 * runs.split + 200, classes=20)


def read_curves(rows):
    fractions = {1: 0.5, 2: 1, 3: 0.9}
    return [
        [(epoch * (split + 1), {"task_accuracy": best * fraction}) for epoch, fraction in fractions.items()]
        for split, best in zip(rows.split, rows.best_task_accuracy, strict=True)
    ]


def test_splits_of_different_sizes_are_averaged_by_epoch_at_the_largest_fraction():
    result = analyse_learning(make_learning_runs(), read_curves)
    efficiency, dynamics = result.efficiency, result.dynamics
    assert efficiency.labeling.tolist() == ["shape", "texture"] * 2
    assert efficiency.best_task_accuracy.tolist() == pytest.approx([0.51, 0.31, 0.81, 0.61])
    assert np.allclose(efficiency[["runs", "best_task_accuracy_sd", "chance_accuracy"]], [3, 0.01, 0.05])
    assert dynamics.epoch.tolist() == [1, 2, 3] * 2 and (dynamics.train_fraction == 1).all()
    assert dynamics.task_accuracy.tolist() == pytest.approx([0.405, 0.81, 0.729, 0.305, 0.61, 0.549])
    assert dynamics.task_accuracy_sd.tolist() == pytest.approx([0.005, 0.01, 0.009] * 2)


def test_extra_axis_gets_panels_and_unfinished_runs_are_excluded():
    runs = make_learning_runs(lr=[0.1, 0.2])
    runs.loc[(runs.lr == 0.2) & ((runs.train_fraction == 1) | (runs.split > 0)), "status"] = "running"
    result = analyse_learning(runs, read_curves)
    assert result.panel_fields == ["arch", "data", "lr"]
    incomplete = result.dynamics[result.dynamics.lr == 0.2]
    assert (incomplete.train_fraction == 0.5).all() and (incomplete.runs == 1).all()
    assert incomplete.task_accuracy.max() == pytest.approx(0.5)
    labels = [axes.get_xlabel() for axes in draw_figure(result).axes[1::2]]
    assert labels == ["Epoch, on 100% of the data", "Epoch, on 50% of the data"]


def test_summary_shows_task_accuracy_of_texture_head(capsys):
    print_recipe_table(
        simulate_sweep(make_grid_settings(labeling=["texture"])).runs.assign(
            val_accuracy=np.nan, task_accuracy=0.123
        )
    )
    assert "12.3%" in capsys.readouterr().out


def test_sweep_without_tasks_or_probes_raises_input_error():
    runs = simulate_sweep(make_grid_settings(lr=[0.1])).runs
    with pytest.raises(InputError, match="No run has labeling"):
        analyse_learning(runs, read_curves)
    with pytest.raises(InputError, match="--measure probes"):
        summarise_probes(runs, {})


def test_probes_are_sorted_by_depth_with_split_sd_and_published_values():
    runs = simulate_sweep(make_grid_settings(arch=["alexnet"], seed=[0, 1])).runs
    for layer, shape in {"fc6": 0.5, "features.10": 0.7, "features.2": 0.8, "pool3": 0.6}.items():
        runs[f"probe_shape_accuracy/{layer}"] = shape + 0.1 * runs.seed
        runs[f"probe_texture_accuracy/{layer}"] = 0.3
        runs[f"probe_shape_sd/{layer}"], runs[f"probe_texture_sd/{layer}"] = 0.02 + 0.02 * runs.seed, 0.01
    result = summarise_probes(runs, {("alexnet", "pool3"): (0.1, 0.2), ("resnet50", "pre-pool"): (0.3, 0.4)})
    table = result.table.set_index("layer")
    assert table.index.tolist() == ["features.2", "features.10", "pool3", "fc6", "pre-pool"]
    assert table.source.tolist() == ["sweep"] * 4 + ["paper"]
    assert table.filter(like="probe").loc["pool3"].tolist() == pytest.approx(
        [0.65, 0.03, 0.1, 0.3, 0.01, 0.2]
    )
    assert pd.isna(table.paper_probe_shape_accuracy["fc6"])
    assert [axes.get_title() for axes in draw_figure(result).axes] == [
        "alexnet",
        "resnet50\n(the paper only)",
    ]
