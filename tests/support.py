"""Small datasets, and ways to run the product as a user does."""

import csv
import io
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from texbias import Recipe
from texbias.data.loading.staging import stage_subset
from texbias.data.loading.stimulus_pixels import StagedStimuli, stage_stimuli
from texbias.data.sampling.subset import select_subset, uses_all_classes
from texbias.data.sources.layouts import open_source
from texbias.data.sources.stimuli import find_stimuli
from texbias.training.loop import TrainingRun
from texbias.training.runtime.worker import Worker

REPOSITORY_ROOT = Path(__file__).parent.parent

# For tests that use a GPU where there is one.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

# Two cats, a dog, an airplane, and a fish that is in no superclass.
SYNSETS = ("n02123045", "n02123159", "n02085782", "n02690373", "n01440764")

SMALL_RECIPE_FIELDS = {"arch": "small_cnn", "resolution": 24, "batch_size": 8, "steps": 60, "lr": 0.05}


def make_noise_image(kind, random, size=None):
    """Return noise around a colour that `kind` determines."""
    size = size or random.integers(20, 48, 2)
    colour = np.random.default_rng(kind).integers(40, 216, 3)
    return Image.fromarray((colour + random.integers(-40, 40, (*size, 3))).astype(np.uint8))


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    # A file's bytes determine its index in the batches, and compressed PNGs change with Pillow's release.
    image.save(path, compress_level=0, **options)
    return path


def write_synset_dataset(root, classes=SYNSETS, train_count=12, val_count=4, seed=0):
    random = np.random.default_rng(seed)
    for kind, name in enumerate(classes):
        for i in range(train_count):
            save_image(make_noise_image(kind, random), root / "train" / name / f"{name}_{i}.JPEG")
        for i in range(val_count):
            save_image(
                make_noise_image(kind, random),
                root / "val" / name / f"ILSVRC2012_val_{kind * val_count + i:08}.JPEG",
            )
    return root


def write_stimuli(root, seed=0):
    random, kinds = np.random.default_rng(seed), {"cat": 0, "dog": 2, "airplane": 3, "oven": 9}
    for shape in kinds:
        for texture in kinds:
            for i, shown in enumerate((shape, texture, texture), start=1):
                save_image(
                    make_noise_image(kinds[shown], random, (32, 32)),
                    root / shape / f"{shape}{i}-{texture}{i}.png",
                )
    return root


def make_worker(stimuli, cache, **options):
    stimuli = find_stimuli(stimuli)
    return Worker(StagedStimuli(stimuli, stage_stimuli(stimuli, cache)), **options)


def make_dataset(path, cache, labeling="superclass", images_per_class=1000, stream=False):
    return stage_subset(
        select_subset(open_source(path), uses_all_classes(labeling), images_per_class), cache, stream
    )


def train_run(data, worker, start=None, **fields):
    run = TrainingRun(Recipe(**SMALL_RECIPE_FIELDS).replace(**fields), data, worker, initial_weights=start)
    for _ in run.train():
        pass
    return run


def strip_timing_metrics(curve):
    timing_metrics = ("seconds", "images_per_second")
    return [
        (step, {name: repr(v) for name, v in point.items() if name not in timing_metrics})
        for step, point in curve
    ]


def build_sweep_command(dataset_path, stimuli, out, **fields):
    fields = SMALL_RECIPE_FIELDS | {"lr_wd": 1e-4, "seed": 0} | fields
    assignments = [part for name, value in fields.items() for part in ("--set", f"{name}={value}")]
    path_options = ["--data", dataset_path, "--stimuli", stimuli, "--out", out, "--max-gpus", 0]
    return [sys.executable, *map(str, [REPOSITORY_ROOT / "sweeps" / "lr_wd.py", *path_options, *assignments])]


def run_command(command, expected_status=0, env=None, **options):
    process = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | (env or {}),
        **options,
    )
    assert process.returncode == expected_status, process.stdout + process.stderr
    return process


def run_in_process(command, expected_status=0):
    """Run a sweep file or `-m texbias` in this process, which saves the time of the imports."""
    _, *arguments = map(str, command)
    run, arguments = (
        (runpy.run_module, arguments[1:]) if arguments[0] == "-m" else (runpy.run_path, arguments)
    )
    argv, handlers = sys.argv, {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    sys.argv, code = arguments, 0
    try:
        with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
            run(arguments[0], run_name="__main__")
    except SystemExit as error:
        code = error.code
    finally:
        sys.argv = argv
        for each, handler in handlers.items():
            signal.signal(each, handler)
    assert code == expected_status, stdout.getvalue() + stderr.getvalue()
    return subprocess.CompletedProcess(command, code, stdout.getvalue(), stderr.getvalue())


def run_cli_in_process(*arguments, expected_status=0):
    return run_in_process([sys.executable, "-m", "texbias", *arguments], expected_status)


def run_cli(*arguments, **options):
    return run_command([sys.executable, "-m", "texbias", *arguments], **options)


def read_mlflow_runs(out, name="lr_wd"):
    """Return the sweep's runs, after asserting the invariants that hold once a command has ended."""
    from texbias.tracking.store import TrackingStore  # the training tests also run where there is no MLflow

    store = TrackingStore(out)
    runs = list(store.iterate_runs([store.get_experiment(name).experiment_id]))
    assert len({run.data.tags["key"] for run in runs}) == len(runs)
    for run in runs:
        assert run.info.status != "RUNNING"
        steps = [metric.step for metric in store.client.get_metric_history(run.info.run_id, "train_loss")]
        assert len(set(steps)) == len(steps)
    return runs


def corrupt_file(path, kind):
    content = path.read_bytes()
    middle = len(content) // 2
    damaged = {
        "empty": b"",
        "truncated": content[:middle],
        "zeros": bytes(len(content)),
        # A checksum is the only way to see this one in a ZIP archive.
        "zeroed_block": content[: middle // 2] + bytes(middle // 2) + content[2 * (middle // 2) :],
    }
    path.write_bytes(damaged[kind])


def write_doc_examples(page, directory):
    """Write each Python block of docs/PAGE whose first line is `# NAME.py` to `directory`."""
    text = (REPOSITORY_ROOT / "docs" / page).read_text()
    examples = re.findall(r"^```python\n(# (\w+\.py)\n.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert examples
    for code, name in examples:
        (directory / name).write_text(code)
    return [directory / name for _, name in examples]


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def wait_for_checkpoint(output_directory):
    start_time = time.time()

    def has_new_checkpoint():
        with suppress(FileNotFoundError):
            paths = output_directory.glob("runs/*/checkpoint-*")
            return any(path.stat().st_mtime > start_time for path in paths)

    wait_until(has_new_checkpoint)
