import pytest

from tests.evaluation.benchmark_files import write_benchmark
from tests.sweep.workspace import DISPATCH_MODES, count_planned_jobs
from texbias import InputError, Range, evaluate_benchmark, heatmap_cells
from texbias.analysis.stats.cell_tests import is_minimised
from texbias.config.measures import get_builtin_measure, parse_measure

METRIC = "partial_human_error_consistency"


@pytest.fixture
def benchmark_root(tmp_path, monkeypatch):
    monkeypatch.setenv("TEXBIAS_HUMAN_BENCHMARK", str(root := tmp_path / "benchmark"))
    return write_benchmark(root, ["edge"])


@pytest.mark.parametrize("workspace", DISPATCH_MODES, indirect=True)
def test_scores_come_from_kept_weights_and_follow_the_data(workspace, benchmark_root):
    workspace.run_sweep(axes={"seed": [0, 1]})
    outcome = workspace.run_sweep(axes={"seed": [0, 1]}, measures="human")
    assert count_planned_jobs(outcome.plan) == {"jobs_to_score": 2}
    assert count_planned_jobs(workspace.plan_sweep(measures="human")) == {"completed_jobs": 1}
    runs = workspace.read_runs()
    assert heatmap_cells(runs, metrics=[METRIC]).cells[METRIC].item() == pytest.approx(runs[METRIC].mean())

    write_benchmark(benchmark_root, ["colour"])
    assert count_planned_jobs(workspace.run_sweep(measures="human").plan) == {"jobs_to_score": 1}
    runs = workspace.read_runs()
    assert runs[METRIC].notna().tolist() == [True, False]  # seed 1 has only the score on other datasets
    expected = evaluate_benchmark("run:a/seed=0", out=workspace.output_directory).table.iloc[1]
    for name in ("ood_accuracy", "observed_consistency", "error_consistency"):
        assert runs[f"partial_human_{name}"][0] == pytest.approx(expected[name])


def test_search_maximises_the_requested_metric(workspace, benchmark_root):
    options = {"axes": {"lr": Range(0.01, 1)}, "trials": 3, "min_accuracy": 0, "measures": "human"}
    with pytest.raises(InputError, match=f"Did you mean {METRIC}"):
        workspace.plan_sweep(maximise="human_error_consistency", **options)
    outcome = workspace.run_sweep(maximise=METRIC, **options)
    expected = outcome.runs.set_index("key")[METRIC].to_dict()
    assert {
        trial.user_attrs["key"]: trial.values[1] for trial in outcome.plan.search._study.trials
    } == expected


def test_best_accuracy_difference_is_the_lowest_on_each_dataset():
    assert is_minimised("human_accuracy_difference") and is_minimised("human_accuracy_difference/edge")
    assert not is_minimised("human_error_consistency/edge")


def test_a_users_module_may_be_named_human():
    assert get_builtin_measure(parse_measure("human:compute_score")) is None
    assert get_builtin_measure(parse_measure("human(datasets='edge')"))
