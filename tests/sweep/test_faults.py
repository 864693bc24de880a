"""Workers and drivers that raise, hang or are killed, on real Ray."""

import json
import random
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

from tests.stylize.published import write_adain_weights
from tests.support import (
    REPOSITORY_ROOT,
    build_sweep_command,
    make_dataset,
    make_worker,
    read_mlflow_runs,
    run_cli,
    run_command,
    run_in_process,
    strip_timing_metrics,
    train_run,
    wait_for_checkpoint,
    wait_until,
)
from texbias.tracking.store import TrackingStore
from texbias.tracking.table import read_runs


def list_busy_workers(driver):
    with suppress(psutil.Error):
        children = psutil.Process(driver.pid).children(recursive=True)
        return [child for child in children if "".join(child.cmdline()).startswith("ray::_Inner")]
    return []


@pytest.mark.cluster
def test_killed_workers_and_drivers_change_no_result(dataset_path, stimuli, output_directory, tmp_path):
    generator, steps = random.Random(0), 250
    command = build_sweep_command(dataset_path, stimuli, output_directory, seed="0,1,2", steps=steps)
    command.append("--checkpoint-seconds=0")

    def wait_for_progress():
        wait_for_checkpoint(output_directory)
        time.sleep(generator.uniform(0, 0.2))

    for targets in (["worker", "driver"], ["worker"]):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as driver:
            for target in targets:
                wait_for_progress()
                if target == "driver":
                    driver.kill()
                else:
                    generator.choice(wait_until(lambda: list_busy_workers(driver))).kill()
        assert driver.returncode == (-9 if "driver" in targets else 0)
        assert "running" not in read_runs("lr_wd", output_directory).status.tolist()

    runs, store = read_mlflow_runs(output_directory), TrackingStore(output_directory)
    assert [run.data.tags["status"] for run in runs] == ["finished"] * 3
    assert any("resumed_at_step" in run.data.tags for run in runs)
    data, worker = make_dataset(dataset_path, tmp_path / "cache"), make_worker(stimuli, tmp_path / "cache")
    for run in runs:
        expected = train_run(data, worker, steps=steps, lr_wd=1e-4, seed=run.data.params["seed"])
        history = store.client.get_metric_history(run.info.run_id, "train_loss")
        losses = sorted((metric.step, metric.value) for metric in history)
        assert losses == [(step, point["train_loss"]) for step, point in expected.curve]
        curve, weights = store.read_result(run.info.run_id).curve, torch.load(run.data.tags["weights"])
        assert strip_timing_metrics(curve) == strip_timing_metrics(expected.curve)
        torch.testing.assert_close(weights, expected.copy_weights(), atol=0, rtol=0)
    assert {file.name[:6] for file in output_directory.glob("runs/*/*")} - {".lock"} == {"weight", "result"}


@pytest.mark.cluster
def test_killed_worker_changes_no_result_of_an_intervention(dataset_path, stimuli, tmp_path):
    write_adain_weights(tmp_path)
    adain = {"objective.decoder": "decoder.pth", "objective.encoder": "vgg_normalised.pth"}
    variants = [
        {"objective": "simclr", "objective.width": 16},
        {"objective": "dino", "objective.width": 16, "objective.prototypes": 16, "objective.local_crops": 2},
        {"objective": "adversarial"},
        {"objective": "debiased"} | {name: str(tmp_path / file) for name, file in adain.items()},
        {"objective": "supervised"} | {f"{name}_schedule": "dvd" for name in ("blur", "colour", "contrast")},
    ]
    base = {"arch": "small_cnn", "resolution": 16, "batch_size": 4, "steps": 150, "lr": 0.01}
    (sweep_path := tmp_path / "variants.yaml").write_text(
        json.dumps({"base": base, "axes": {"objective": variants}})
    )
    command = [
        sys.executable,
        "-m",
        "texbias",
        "run",
        sweep_path,
        f"--data={dataset_path}",
        f"--stimuli={stimuli}",
    ]

    # With one core, one worker trains the runs in turn. It is killed once in each.
    killed_keys, killed_directory = set(), tmp_path / "killed"
    options = [f"--out={killed_directory}", "--checkpoint-seconds=0"]
    with subprocess.Popen(["taskset", "-c", "0", *command, *options], stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            keys = {path.parent.name for path in killed_directory.glob("runs/*/checkpoint-*")}
            if keys - killed_keys:
                killed_keys |= keys
                for worker in list_busy_workers(driver):
                    worker.kill()
            time.sleep(0.02)
    assert driver.returncode == 0
    run_command([*command, f"--out={tmp_path / 'undisturbed'}"])

    killed, undisturbed = (
        {run.data.tags["key"]: run.data.tags for run in read_mlflow_runs(directory, "variants")}
        for directory in (killed_directory, tmp_path / "undisturbed")
    )
    assert len(killed) == len(variants) and all("resumed_at_step" in tags for tags in killed.values())
    for key, tags in undisturbed.items():
        torch.testing.assert_close(
            torch.load(killed[key]["weights"]), torch.load(tags["weights"]), atol=0, rtol=0
        )


def test_failed_runs_are_retried_then_recorded(dataset_path, stimuli, output_directory, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "tests/sweep")
    monkeypatch.setenv("ATTEMPTS", str(attempts_path := output_directory / "attempts"))
    archs = [f"networks:build_{name}_model" for name in ("raising", "exiting", "hanging", "unmeasurable")]
    command = build_sweep_command(
        dataset_path, stimuli, output_directory, arch=",".join([*archs, "small_cnn"])
    )
    process = run_in_process([*command, "--stuck-seconds=8", "--measure=neighbours"], expected_status=1)
    assert "ArithmeticError: injected fault" in process.stderr
    assert sorted(attempts_path.read_text().split()) == ["exit"] * 2 + ["hang"] * 2 + ["raise"] * 3
    runs = {run.data.params["arch"]: run for run in read_mlflow_runs(output_directory)}
    failed = runs.pop("networks:build_raising_model")
    assert failed.info.status == "FAILED" and "in _raise_error" in failed.data.tags["traceback"]
    unmeasured = runs.pop("networks:build_unmeasurable_model")
    assert unmeasured.info.status == "FAILED" and "in compute_measures" in unmeasured.data.tags["traceback"]
    assert (output_directory / "runs" / unmeasured.data.tags["key"] / "weights.pt").exists()
    assert len(runs) == 3 and len({run.data.metrics["train_loss"] for run in runs.values()}) == 1


@pytest.mark.cluster
@pytest.mark.skipif(psutil.cpu_count() < 2, reason="needs two workers")
def test_faulty_device_stops_the_sweep_before_every_run_fails(dataset_path, stimuli, tmp_path):
    """The network's module is beside a sweep file outside the working directory."""
    shutil.copy(REPOSITORY_ROOT / "tests/sweep/networks.py", tmp_path)
    shutil.copy(REPOSITORY_ROOT / "sweeps/lr_wd.py", tmp_path)
    seeds = ",".join(map(str, range(2 * psutil.cpu_count() + 4)))
    fields = {"arch": "networks:build_device_error_model", "seed": seeds, "steps": 10**6}
    options = build_sweep_command(dataset_path, stimuli, tmp_path, **fields)[2:]
    variables = {"ATTEMPTS": str(tmp_path / "pids")}
    stderr = run_cli("run", tmp_path / "lr_wd.py", *options, expected_status=2, env=variables).stderr
    assert (
        "a device is probably out of memory or faulty" in stderr and "this device is out of memory" in stderr
    )
    statuses = [run.data.tags["status"] for run in read_mlflow_runs(tmp_path)]
    assert statuses.count("interrupted") == 1 and 3 <= statuses.count("failed") <= 3 + psutil.cpu_count()
