"""The scripts of the sweeps with a 1,000-way head, and the runs that those sweeps share."""

import dataclasses
import runpy

import pandas as pd
import pytest

from tests.analysis.simulated import make_grid_settings, simulate_sweep
from tests.support import REPOSITORY_ROOT
from texbias.analysis import answer
from texbias.storage.result import BEST_METRICS
from texbias.tracking import details


def simulate_imagenet_sweep(settings, **options):
    results = simulate_sweep([{"labeling": "imagenet"} | values for values in settings], **options)
    runs = results.runs.assign(task_accuracy=0.5 + 0.02 * results.runs.index, training_images=256_000)
    runs = runs.assign(**{name: runs[score] for name, score in BEST_METRICS.items()})
    return dataclasses.replace(results, runs=runs)


@pytest.fixture
def run_script(monkeypatch, tmp_path):
    """A function that runs a script on `results` without drawing, and returns its tables by name."""

    def run(name, results):
        monkeypatch.setattr(details, "read_results", lambda sweep, out: results)
        monkeypatch.setattr(answer, "render_figure", lambda result, file_format: b"")
        runpy.run_path(str(REPOSITORY_ROOT / "analysis" / f"{name}.py"))["main"]("simulated", tmp_path)
        return {path.stem: pd.read_csv(path) for path in tmp_path.glob(f"figures/{name}*.csv")}

    return run


def test_table2_without_pairs_keeps_unmatched_published_rows(run_script):
    settings = make_grid_settings(arch=["vgg16"], crop=["random", "center"])
    tables = run_script(
        "table2",
        simulate_imagenet_sweep(
            settings, status_fn=lambda r: "finished" if r.crop == "random" else "running"
        ),
    )
    (table,) = tables.values()
    assert table.source.tolist() == ["sweep"] + ["paper"] * 7
    assert table.loc[0, ["best_task_accuracy", "paper_best_task_accuracy"]].tolist() == [0.5, 0.718]


def test_superclass_head_is_not_merged_with_published_top1(run_script):
    table = run_script(
        "table2",
        simulate_imagenet_sweep(make_grid_settings(labeling=["superclass"], crop=["random", "center"])),
    )["table2"]
    assert table.paper_best_task_accuracy.notna().tolist() == [False] * 2 + [True] * 8


def test_figure5_fits_standard_networks_against_top1(run_script):
    standard_archs = ["googlenet", "resnet50", "resnet101", "resnet152", "densenet121"]
    results = simulate_imagenet_sweep(
        make_grid_settings(arch=[*standard_archs, "cornet_r"]),
        accuracy_fn=lambda r: 0.5 + 0.4 * (r.arch > "r"),
    )
    results.runs["shape_bias"] = (0.5 * results.runs.task_accuracy).where(
        results.runs.arch != "cornet_r", 0.9
    )
    tables = run_script("figure5", results)
    assert set(tables["figure5.points"].arch) == set(standard_archs)
    assert tables["figure5.fits"].loc[0, ["r", "slope"]].tolist() == pytest.approx([1, 0.5])
    cornet = tables["figure5_networks"].set_index("arch").loc["cornet_r"]
    assert (cornet.shape_bias, cornet.paper_shape_bias) == (0.9, 0.367)


def test_figure_a2_selects_paper_network_and_finds_first_peaks(run_script):
    scores = {"texture_accuracy": [3, 2, 1], "shape_accuracy": [1, 3, 3], "task_accuracy": [1, 2, 3]}
    curve = [(2000 * (i + 1), {name: values[i] / 10 for name, values in scores.items()}) for i in range(3)]
    results = simulate_imagenet_sweep(make_grid_settings(arch=["alexnet", "inception_resnet_v2"]))
    tables = run_script("figure_a2", dataclasses.replace(results, read_curve=lambda row: curve))
    measured = tables["figure_a2_peaks"].query("source == 'sweep'")
    assert measured.filter(regex="epoch$").to_numpy().tolist() == [[2, 8, 4, 50, 6, 122]]
    assert tables["figure_a2.curves"].task_accuracy.tolist() == [0.1, 0.2, 0.3]


def test_sweeps_share_the_runs_that_their_docstrings_name():
    def compute_keys(name, demo=False):
        sweep = runpy.run_path(str(REPOSITORY_ROOT / "sweeps" / f"{name}.py"))["sweep"]
        return {
            recipe.resolve_steps(10**6).compute_key("images")
            for recipe in (sweep.to_demo() if demo else sweep).list_recipes()
        }

    assert compute_keys("probes") < compute_keys("crop") and compute_keys("probes", demo=True) < compute_keys(
        "crop", demo=True
    )
    assert len(compute_keys("crop") & compute_keys("architectures")) == 1
    assert len(compute_keys("augmentation") & compute_keys("lr_wd")) == 3
