"""End-to-end sweeps through the command line."""

import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from tests.support import (
    build_sweep_command,
    make_dataset,
    make_worker,
    parse_csv,
    read_mlflow_runs,
    run_cli_in_process,
    run_command,
    run_in_process,
    train_run,
    wait_until,
    write_stimuli,
)
from texbias.tracking.store import TrackingStore
from texbias.tracking.table import read_runs


@pytest.fixture(scope="module")
def initial_sweep(dataset_path, stimuli, tmp_path_factory):
    """A sweep of two runs on Ray, one of which diverges. Tests may add other sweeps to its store."""
    directory = tmp_path_factory.mktemp("first") / "my results?#%41"
    return directory, run_command(build_sweep_command(dataset_path, stimuli, directory, lr="0.05,1e9"))


def test_command_prints_plan_progress_and_summary(initial_sweep):
    directory, process = initial_sweep
    expected_texts = [
        "2 in all: 0 done, 2 to train",
        "18 of 48 are scored",
        "[2/2]",
        "shape bias",
        "Heatmap: ",
        "texbias ui --out",
    ]
    assert all(text in process.stdout for text in expected_texts)
    assert process.stdout.startswith("Sweep lr_wd, on this machine")
    assert process.stderr == ""
    assert (directory / "figures/lr_wd.png").read_bytes().startswith(b"\x89PNG")


def test_mlflow_has_params_metrics_weights_and_decisions(initial_sweep, dataset_path, stimuli, tmp_path):
    directory, _ = initial_sweep
    runs = {run.data.tags["status"]: run for run in read_mlflow_runs(directory)}
    assert set(runs) == {"finished", "diverged"}
    run, client = runs["finished"], TrackingStore(directory).client
    expected_params = {"lr": "0.05", "lr_wd": "0.0001", "weight_decay": "0.002", "mapping": "sum"}
    assert expected_params.items() <= run.data.params.items()
    assert {"device", "precision", "version.torch"} <= set(run.data.tags)
    assert run.data.metrics["images_per_second"] > 0
    assert [metric.step for metric in client.get_metric_history(run.info.run_id, "shape_bias")] == [30, 60]

    expected = train_run(make_dataset(dataset_path, tmp_path), make_worker(stimuli, tmp_path), lr_wd=1e-4)
    weights = torch.load(run.data.tags["weights"], weights_only=True)
    torch.testing.assert_close(weights, expected.copy_weights(), atol=0, rtol=0)
    decisions_path = Path(client.download_artifacts(run.info.run_id, "decisions.csv", tmp_path))
    decisions = parse_csv(decisions_path.read_text())
    assert [row["decision"] for row in decisions] == expected.get_result().decisions
    hits = [row for row in decisions if row["decision"] == row["shape"] != row["texture"] != "oven"]
    assert len(hits) == run.data.metrics["shape_hits"]


def test_status_export_and_heatmap(initial_sweep, tmp_path):
    directory, _ = initial_sweep
    assert "1 finished" in run_cli_in_process("status", "--out", directory).stdout
    exported = run_cli_in_process("export", "lr_wd", "--out", directory).stdout
    rows = {row["status"]: row for row in parse_csv(exported)}
    assert (rows["finished"]["shape_hits"], rows["diverged"]["shape_bias"]) == ("6", "")
    run_cli_in_process(
        "heatmap", "lr_wd", "-x", "lr", "-y", "crop", "-o", tmp_path / "bias.pdf", "--out", directory
    )
    cells = parse_csv((tmp_path / "bias.cells.csv").read_text())
    assert [row["state"] for row in cells] == ["shown", "diverged"]
    stderr = run_cli_in_process("status", "lr_w", "--out", directory, expected_status=2).stderr
    assert "Did you mean lr_wd" in stderr


@pytest.mark.usefixtures("in_process_dispatch")
def test_repeated_command_trains_nothing_and_wider_grid_trains_only_new_runs(
    initial_sweep, dataset_path, stimuli
):
    directory, _ = initial_sweep
    run_ids = {run.info.run_id for run in read_mlflow_runs(directory)}
    stdout = run_in_process(build_sweep_command(dataset_path, stimuli, directory, lr="5e-2,1e9")).stdout
    assert "2 done, 0 to train" in stdout and "Starting Ray" not in stdout
    assert {run.info.run_id for run in read_mlflow_runs(directory)} == run_ids

    wider_command = build_sweep_command(dataset_path, stimuli, directory, lr="0.05,1e9,0.02")
    wider_command += ["--name", "=wider/$x$", "--no-weights"]
    plan_text = run_in_process([*wider_command, "--dry-run"]).stdout
    assert "2 to copy, 1 to train" in plan_text and "core-hours" in plan_text
    assert "[1/1] lr=0.02" in run_in_process(wider_command).stdout
    tags = {run.data.params["lr"]: run.data.tags for run in read_mlflow_runs(directory, "=wider/$x$")}
    assert [tags[lr]["origin"] for lr in ("0.05", "0.02")] == ["copied", "trained"]
    assert "weights" not in tags["0.02"]


def test_result_missing_from_storage_is_copied_from_mlflow(initial_sweep, dataset_path, stimuli, tmp_path):
    directory, _ = initial_sweep
    command = [
        *build_sweep_command(dataset_path, stimuli, directory),
        "--name",
        "copy",
        "--storage",
        tmp_path,
    ]
    assert "1 to copy, 0 to train" in run_in_process(command).stdout
    assert read_runs("copy", directory).shape_hits.tolist() == [6]


@pytest.mark.usefixtures("in_process_dispatch")
def test_new_stimuli_require_a_new_name_and_no_training(initial_sweep, dataset_path, tmp_path):
    directory, _ = initial_sweep
    shutil.rmtree(write_stimuli(tmp_path, seed=1) / "dog")
    command = build_sweep_command(dataset_path, tmp_path, directory, lr="0.05,1e9")
    assert "other stimuli" in run_in_process(command, expected_status=2).stderr
    stdout = run_in_process([*command, "--name", "other", "--suppression"]).stdout
    assert "1 to score from kept weights, 0 to train" in stdout
    (run,) = read_runs("other", directory).query("status == 'finished'").itertuples()
    assert (run.stimuli_scored, run.shape_hits, run.val_accuracy) == (12, 4, 1)
    # These classes differ in colour alone.
    assert run.shape_suppressed == 1 and run.colour_suppressed < 0.9


@pytest.mark.usefixtures("in_process_dispatch")
def test_new_measure_is_computed_from_stored_weights(initial_sweep, dataset_path, stimuli):
    directory, _ = initial_sweep
    command = [*build_sweep_command(dataset_path, stimuli, directory), "--name=measured", "--suppression"]
    assert "1 to score from kept weights, 0 to train" in run_in_process(command).stdout
    (run,) = read_runs("measured", directory).itertuples()
    assert (run.shape_suppressed, run.best_shape_hits) == (1, 6)


def test_sigint_and_sigterm_save_a_checkpoint_that_the_next_command_resumes(
    dataset_path, stimuli, output_directory
):
    command = build_sweep_command(dataset_path, stimuli, output_directory, steps=50_000, evaluations=1000)
    store = TrackingStore(output_directory)

    def is_training_after(step):
        time.sleep(0.3)  # each query takes CPU time from the sweep
        runs = store.iterate_runs([sweep.experiment_id for sweep in store.list_experiments()])
        run_ids = [run.info.run_id for run in runs if run.info.status == "RUNNING"]
        histories = [store.client.get_metric_history(run_id, "train_loss") for run_id in run_ids]
        return any(metric.step > step for history in histories for metric in history)

    def terminate_job(driver):
        """As Slurm does: every process gets SIGTERM, and the driver gets another from its shell."""
        for process in (driver, *psutil.Process(driver.pid).children(recursive=True), driver):
            with suppress(psutil.NoSuchProcess):
                process.terminate()

    steps = [0]
    for stop_sweep in (lambda driver: driver.send_signal(signal.SIGINT), terminate_job):
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as driver:
            try:
                wait_until(lambda: is_training_after(steps[-1]))
                stop_sweep(driver)
                assert (driver.wait(60), driver.stderr.read()) == (130, "")
            finally:
                driver.kill()
        (run,) = read_mlflow_runs(output_directory)
        (checkpoint,) = output_directory.glob("runs/*/checkpoint-*")
        assert run.data.tags["status"] == "interrupted"
        assert int(run.data.tags.get("resumed_at_step", 0)) == steps[-1]
        steps.append(torch.load(checkpoint)["step"])
    assert steps[0] < steps[1] < steps[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "weight_decy=1"], "Did you mean weight_decay"),
        (["--set", "crop=centre"], "crop=centre is not possible"),
        (["--data", "/no/such/data"], "/no/such/data does not exist"),
        (["--stimuli", "/no/such/stimuli"], "no directory of stimuli"),
    ],
)
def test_invalid_input_prints_one_line_and_creates_no_store(
    dataset_path, stimuli, tmp_path, options, message
):
    process = run_in_process(
        [*build_sweep_command(dataset_path, stimuli, tmp_path), *options], expected_status=2
    )
    assert message in process.stderr and len(process.stderr.splitlines()) == 1
    assert not (tmp_path / "mlflow.db").exists()
