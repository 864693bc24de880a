"""The analyses, `list` and `gc` on 10,000 runs, as whole commands, and `eval` against a plain batch loop.

It needs the stimuli (TEXBIAS_STIMULI) and timm's ResNet-18.
"""

import dataclasses
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.rows import BenchmarkRow, make_row, time_command
from tests.analysis.simulated import make_grid_settings, simulate_sweep, write_sweep
from texbias.data.sources.fetch import resolve_stimuli_directory
from texbias.storage.result import Result
from texbias.tracking.store import RESULT_FILE, TrackingStore

MODEL = "resnet18.a1_in1k"


def run_benchmark(store: str | None) -> list[BenchmarkRow]:
    evaluation_row = _benchmark_evaluation()  # first, because it fails without its downloads
    with tempfile.TemporaryDirectory() as directory:
        return [*_benchmark_commands(Path(store or directory)), evaluation_row]


def _benchmark_commands(output_directory: Path) -> list[BenchmarkRow]:
    if not (output_directory / "mlflow.db").exists():
        _write_simulated_sweep(output_directory)
    shutil.rmtree(output_directory / "cache", ignore_errors=True)
    commands = {
        "heatmap, without cached decisions": ["heatmap", "simulated"],
        **{name: [name, "simulated"] for name in ("heatmap", "tradeoff", "report", "status")},
        "list": ["list"],
        "gc": ["gc", "--yes"],
    }
    rows = []
    for name, arguments in commands.items():
        seconds, _ = time_command(sys.executable, "-m", "texbias", *arguments, "--out", output_directory)
        rows.append(make_row(f"texbias {name}, 10,000 runs", "s", seconds))
    return rows


def _write_simulated_sweep(output_directory: Path) -> None:
    axes = {"lr": np.logspace(-2, 0.5, 25), "lr_wd": np.logspace(-5, -2.5, 25), "crop": ["random", "center"]}
    results = simulate_sweep(
        make_grid_settings(**axes, seed=range(8)),
        effect_fn=lambda recipe: 0.4 * np.log10(recipe.lr) + 0.3 * (recipe.crop == "center") + 0.4,
        accuracy_fn=lambda recipe: (
            0.92 - 0.08 * (np.log10(recipe.lr_wd) + 4.1) ** 2 - 0.02 * (np.log10(recipe.lr) + 1.5) ** 2
        ),
    )
    write_sweep(TrackingStore(output_directory, create=True), results)
    # The artifacts, which the analyses read, get a real run's 200 points, 20 of them evaluations.
    for path in output_directory.glob(f"artifacts/*/*/artifacts/{RESULT_FILE}"):
        result = Result.from_json(path.read_bytes())
        final_metrics, loss = result.curve[-1][1], {"train_loss": np.pi / 3, "learning_rate": np.pi / 70}
        scores = {name: value for name, value in final_metrics.items() if not name.startswith("best_")}
        curve = [(step, loss | ({} if step % 2000 else scores)) for step in range(200, 40_000, 200)]
        path.write_text(dataclasses.replace(result, curve=[*curve, result.curve[-1]]).to_json())
    # `list` and `gc` read only the names and sizes of the storage's files.
    for key in results.runs.key:
        (directory := output_directory / "runs" / key).mkdir(parents=True)
        for name in (".lock", "result-s.json", "weights-0.pt", "weights.pt"):
            (directory / name).touch()


def _benchmark_evaluation() -> BenchmarkRow:
    import timm
    import torch
    from torchvision import datasets, transforms

    from texbias.evaluation import evaluate

    stimuli = resolve_stimuli_directory(None)

    def run_peer() -> None:
        model = timm.create_model(MODEL, pretrained=True).eval()
        config = timm.data.resolve_model_data_config(model)
        operations = [transforms.ToTensor(), transforms.Normalize(config["mean"], config["std"])]
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model.to(device)
        images = datasets.ImageFolder(stimuli, transforms.Compose(operations))
        with torch.inference_mode():
            torch.cat([model(batch.to(device)).cpu() for batch, _ in torch.utils.data.DataLoader(images, 64)])

    seconds = _time_call(lambda: evaluate(f"timm:{MODEL}", stimuli))  # first, with cold caches
    peer_seconds = _time_call(run_peer)
    return make_row(f"eval of {MODEL}, against a DataLoader loop", "s", seconds, peer_seconds)


def _time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time
