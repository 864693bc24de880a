"""The commands and the scripts in analysis/, on a real MLflow store."""

import runpy
import shutil

import pandas as pd
import pytest
from typer.testing import CliRunner

from tests.analysis.simulated import make_grid_settings, simulate_sweep, write_sweep
from tests.support import REPOSITORY_ROOT
from texbias import InputError
from texbias.cli.main import app
from texbias.tracking.details import read_curves, read_results
from texbias.tracking.serialization import decode_results, decode_tables
from texbias.tracking.store import TrackingStore
from texbias.tracking.table import read_runs

SETTINGS = make_grid_settings(lr=[0.1, 0.2, 0.4], crop=["random", "center"], seed=range(2))
RESULTS = simulate_sweep(
    SETTINGS, lambda r: 4 * r.lr, lambda r: 0.9 - r.lr / 5 - 0.1 * (r.crop == "center"), name="it's"
)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    store = TrackingStore(tmp_path_factory.mktemp("answers"), create=True)
    other_stimuli = simulate_sweep(SETTINGS[:1], name="other_stimuli")
    other_stimuli.runs["stimuli_fingerprint"] = "other"
    for results in (RESULTS, simulate_sweep(SETTINGS[:2], lambda r: 3, name="second", seed=1), other_stimuli):
        write_sweep(store, results)
    return store.output_directory


def invoke(output_directory, *arguments, program=app):
    result = CliRunner().invoke(
        program, [*map(str, arguments), "--out", str(output_directory)], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


def test_results_are_read_from_moved_directory(output_directory, tmp_path):
    moved = shutil.copytree(output_directory, tmp_path / "moved")
    (output_directory / "artifacts").rename(output_directory / "hidden")
    try:
        actual = read_results("it's", moved)
        with pytest.raises(InputError, match=r"result\.json"):
            read_results("it's", output_directory)
    finally:
        (output_directory / "hidden").rename(output_directory / "artifacts")
    order = [RESULTS.runs.key.tolist().index(key) for key in actual.runs.key]
    assert (actual.trials.is_shape_choice == RESULTS.trials.is_shape_choice[order]).all()
    assert (actual.trials.is_texture_choice == RESULTS.trials.is_texture_choice[order]).all()
    assert [actual.read_curve(row)[0] for row in range(12)] == [RESULTS.read_curve(row)[0] for row in order]


def test_results_and_tables_survive_serialization(output_directory):
    expected = read_results(["it's", "second"], output_directory)
    actual = decode_results(invoke(output_directory, "dump-results", "it's", "second"))
    pd.testing.assert_frame_equal(actual.runs, expected.runs, check_exact=True)
    assert actual.runs.attrs == expected.runs.attrs
    assert actual.trials.cues.names.tolist() == expected.trials.cues.names.tolist()
    for name in ("is_known", "is_shape_choice", "is_texture_choice"):
        assert (getattr(actual.trials, name) == getattr(expected.trials, name)).all()
    assert [actual.read_curve(row) for row in range(14)] == [expected.read_curve(row) for row in range(14)]
    (table,) = decode_tables(invoke(output_directory, "dump-tables", "second"))
    pd.testing.assert_frame_equal(table, read_runs("second", output_directory), check_exact=True)


def test_curves_are_read_for_selected_runs(output_directory):
    runs = read_runs("it's", output_directory).iloc[[7, 2]]
    expected = [RESULTS.read_curve(RESULTS.runs.key.tolist().index(key))[0] for key in runs.key]
    assert [curve[0] for curve in read_curves(runs, output_directory)] == expected


def test_remote_artifacts_are_downloaded_and_must_match_logged_hits(output_directory, tmp_path, monkeypatch):
    shutil.copy(output_directory / "mlflow.db", tmp_path / "shared.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/shared.db")
    actual = read_results("second", tmp_path)
    assert actual.trials.shape_hits.sum(axis=1).tolist() == actual.runs.shape_hits.tolist()
    TrackingStore(tmp_path).client.log_metric(actual.runs.run_id[1], "shape_hits", 1, step=10**6)
    with pytest.raises(InputError, match="do not give its logged hits"):
        read_results("second", tmp_path)


def test_tradeoff_of_several_sweeps_requires_same_stimuli(output_directory, tmp_path):
    stdout = invoke(
        output_directory, "tradeoff", "it's", "second", "-o", tmp_path / "t.parquet", "-o", tmp_path / "t.pdf"
    )
    table = pd.read_parquet(tmp_path / "t.parquet")
    assert table.sweep.tolist() == ["it's"] * 6 + ["second"] and table.finished.tolist() == [2] * 7
    assert "is sweep=second" in stdout and (tmp_path / "t.recipes.csv").exists()
    with pytest.raises(InputError, match="different stimuli"):
        invoke(output_directory, "tradeoff", "it's", "other_stimuli")


@pytest.mark.parametrize(
    ("command", "row_count"),
    [
        (["effects"], 9),
        (["correlation"], 3),
        (["curves", "--where", "lr=0.1"], 4),
        (["classes", "--where", "lr=0.1"], 32),
        (["compare", "lr=0.4,crop=center", "lr=0.1,crop=random"], 1),
    ],
)
def test_commands_write_their_tables(output_directory, tmp_path, command, row_count):
    invoke(output_directory, command[0], "it's", *command[1:], "-o", tmp_path / "table.csv")
    assert len(pd.read_csv(tmp_path / "table.csv")) == row_count


def test_commands_take_component_arguments_and_a_measures_metric(output_directory, tmp_path):
    erase = {"augmentation": "mine:erase_patch"}
    settings = [{"augmentation": "none"}, *(erase | {"augmentation.size": size} for size in (8, "none"))]
    results = simulate_sweep(settings, name="components")
    for row in range(3):
        results.read_curve(row)[-1][1]["sparsity"] = row / 4
    write_sweep(TrackingStore(output_directory), results)

    command = "heatmap components -x augmentation.size -y augmentation --metric sparsity --where color=0"
    invoke(output_directory, *command.split(), "-o", tmp_path / "h.svg")
    cells = pd.read_csv(tmp_path / "h.cells.csv").set_index("augmentation.size")
    assert cells.sparsity.dropna().to_dict() == {"(unset)": 0, "8": 0.25, "none": 0.5}
    sides = "augmentation=mine:erase_patch", "augmentation=none"
    invoke(output_directory, "compare", "components", *sides, "-o", tmp_path / "c.parquet")
    assert pd.read_parquet(tmp_path / "c.parquet")["augmentation.size"].tolist() == ["8", "none", "mean"]


def test_report_replaces_previous_report_and_is_not_a_sweep_run(output_directory, tmp_path):
    store = TrackingStore(output_directory)

    def search_tagged_runs(tag):
        return store.client.search_runs([store.get_experiment("it's").experiment_id], f"tags.{tag} = 'true'")

    for crop in ("center", "random"):
        invoke(
            output_directory,
            "report",
            "it's",
            "--where",
            "lr=0.1",
            "--where",
            f"crop={crop}",
            "-o",
            tmp_path / "r.html",
        )
    (logged,) = search_tagged_runs("report")
    store.client.download_artifacts(logged.info.run_id, "report.html", tmp_path)
    assert (tmp_path / "report.html").read_text() == (tmp_path / "r.html").read_text()
    assert logged.data.metrics["pick/shape_bias"] == pytest.approx(RESULTS.runs.shape_bias[:2].mean())
    assert {run.data.tags["key"] for run in search_tagged_runs("front")} == set(RESULTS.runs.key[:2])
    assert len(read_runs("it's", output_directory)) == 12


# The other scripts need the fields and metrics of their own sweeps.
@pytest.mark.parametrize(
    "name", ["augmentation", "figure5", "figure6", "figure_a2", "figure_a3", "table2", "tiny_imagenet"]
)
def test_script_writes_figure_or_table_and_csv(output_directory, name):
    program = runpy.run_path(str(REPOSITORY_ROOT / "analysis" / f"{name}.py"))["app"]
    invoke(output_directory, "--sweep", "it's", program=program)
    suffixes = {
        path.suffix
        for path in output_directory.glob(f"figures/{name}{'*' if name == 'tiny_imagenet' else '.*'}")
    }
    assert ".csv" in suffixes and suffixes & {".pdf", ".png", ".tex"}
