"""Training speed on one GPU, on noise images of real sizes."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks import gpu_peer
from benchmarks.noise import STIMULUS_COUNT, VAL_COUNT, make_noise_dataset
from benchmarks.rows import BenchmarkRow, make_row
from texbias import Recipe
from texbias.data.loading.staging import StagedDataset
from texbias.training.loop import TrainingRun
from texbias.training.runtime.backend import Backend
from texbias.training.runtime.candidates import CANDIDATES
from texbias.training.runtime.slots import ExecutionSlot, interleave_tasks
from texbias.training.runtime.step_builder import StepBuilder, release_memory
from texbias.training.runtime.step_parts import Candidate
from texbias.training.runtime.worker import Worker
from texbias.training.step_config import StepConfig

RECIPES = {
    "resnet50 224 px": Recipe(arch="resnet50"),
    "resnet18 64 px": Recipe(arch="resnet18", resolution=64),
    "resnet50 64 px": Recipe(arch="resnet50", resolution=64),
    "alexnet 224 px": Recipe(arch="alexnet"),
    "vgg16 224 px": Recipe(arch="vgg16"),
    "vit_small 224 px": Recipe(arch="benchmarks.gpu_networks:build_vit_small"),
    "convnext_tiny 224 px": Recipe(arch="convnext_tiny"),
    "user_network 128 px": Recipe(arch="benchmarks.gpu_networks:build_user_network", resolution=128),
}

# The paper's recipe evaluates one image for every 44 that it trains on.
_TRAINED_PER_EVALUATED = 44

# The peak GPU memory of one process while it fills the compilers' caches.
_WARM_UP_BYTES = 15e9


def run_benchmark(
    only: list[str], seconds: float, peers: list[str], candidates: list[str]
) -> Iterator[BenchmarkRow]:
    """Yields each row once it is measured, so that a later failure or a time limit loses none."""
    candidate_by_name = {candidate.name: candidate for candidate in CANDIDATES}
    if unknown := {name for names in candidates for name in names.split(",")} - set(candidate_by_name):
        raise SystemExit(f"{min(unknown)!r} is not one of the candidates: {', '.join(candidate_by_name)}.")
    if unmatched := [text for text in only if not any(text in name for name in RECIPES)]:
        raise SystemExit(f"No row has {unmatched[0]!r} in its name. One is 'resnet50 224 px'.")
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    recipes = {name: recipe for name, recipe in RECIPES.items() if any(text in name for text in only)}
    combinations = [[candidate_by_name[name] for name in names.split(",")] for names in candidates]
    _fill_compiler_caches(list(recipes.values()), peers)
    with tempfile.TemporaryDirectory() as directory:
        for name, recipe in recipes.items():
            yield from compare_with_peers(
                name, recipe, Path(directory), torch.device("cuda"), seconds, peers, combinations
            )


def compare_with_peers(
    name: str,
    recipe: Recipe,
    directory: Path,
    device: torch.device,
    seconds: float,
    peers: Sequence[str],
    combinations: Sequence[Sequence[Candidate]] = (),
) -> Iterator[BenchmarkRow]:
    """Time the worker's own selection against each peer, and each combination against that selection."""
    size = (375, 500) if recipe.resolution > 64 else (recipe.resolution,) * 2
    data, stimuli = make_noise_dataset(size, directory)
    worker, start_time = Worker(stimuli, device.type), time.perf_counter()
    slots = worker.get_slots(recipe, data)
    start_seconds, tags = time.perf_counter() - start_time, dict(slots[0].tags)
    yield make_row(f"{name}: start, selecting {tags.get('kernels', 'none')}", "s", start_seconds) | tags

    builder = StepBuilder(slots[0].objective.step_config, device, worker.backend.precision, plain=False)
    step_seconds, shared_seconds = builder.time_slots(slots[:1]), builder.time_slots(slots)
    steps = max(1, round(seconds / shared_seconds / len(slots)))
    rates = {
        "step": recipe.batch_size / step_seconds,
        f"shared by {len(slots)}": recipe.batch_size / shared_seconds,
    }
    measure_loop = partial(_measure_loop, recipe.replace(steps=steps, lr=1e-3), data, worker, slots)
    rates["loop"] = measure_loop([0] * len(slots))
    if len(slots) > 1:  # these runs share no batches
        rates["loop with distinct seeds"] = measure_loop(range(len(slots)))
    del worker, slots, measure_loop
    for peer in peers:
        release_memory(device)
        peer_rate = gpu_peer.measure_throughput(recipe, peer, device)
        for kind, rate in rates.items():
            yield make_row(f"{name}: {kind}, against the {peer} peer", "images/s", rate, peer_rate)
    for combination in combinations:
        label = f"{name}: step with {','.join(candidate.name for candidate in combination)}"
        rate = recipe.batch_size / builder.benchmark_candidates(combination)
        yield make_row(label, "images/s", rate, rates["step"])
    del builder
    release_memory(device)


def _measure_loop(
    recipe: Recipe, data: StagedDataset, worker: Worker, slots: Sequence[ExecutionSlot], seeds: Sequence[int]
) -> float:
    """Return the images per second of one whole run in each slot, with cropping and evaluation."""

    def train(steps: int, seed: int, slot: ExecutionSlot) -> Iterator[bool]:
        evaluated_count = steps * recipe.batch_size / _TRAINED_PER_EVALUATED
        evaluations = max(1, round(evaluated_count / (VAL_COUNT + STIMULUS_COUNT)))
        run = TrainingRun(recipe.replace(steps=steps, evaluations=evaluations, seed=seed), data, worker, slot)
        yield from run.train()
        assert run.get_result().status == "finished"

    for steps in (2, recipe.steps):  # the first is a warm-up
        start_time = time.perf_counter()
        for _ in interleave_tasks([partial(train, steps, seed) for seed in seeds], slots):
            pass
    return len(slots) * recipe.steps * recipe.batch_size / (time.perf_counter() - start_time)


def _fill_compiler_caches(recipes: Sequence[Recipe], peers: Sequence[str]) -> None:
    """Compile in parallel processes. Sequential compilation would take most of the benchmark."""
    fitting_count = int(torch.cuda.get_device_properties(0).total_memory / _WARM_UP_BYTES)
    process_count = max(1, min(fitting_count, (os.cpu_count() or 1) // 2))
    with ProcessPoolExecutor(
        process_count, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        tasks = [(recipe, peer) for recipe in recipes for peer in (None, *peers) if peer != "eager"]
        for future in [pool.submit(_compile_step, *task) for task in tasks]:
            future.result()


def _compile_step(recipe: Recipe, peer: str | None) -> None:
    """Take one step of the peer, or of texbias with the candidates that a worker would try."""
    device = torch.device("cuda")
    if peer:
        gpu_peer.build_step(recipe, peer, device)()
        return
    step_config = StepConfig(
        recipe.arch, gpu_peer.CLASS_COUNT, recipe.resolution, recipe.batch_size, recipe.effective_part_size
    )
    builder = StepBuilder(step_config, device, Backend(device).precision, plain=False)
    _, parts = builder.build_parts()
    applicable = [
        candidate for candidate in CANDIDATES if candidate.name != "graph" and candidate.is_applicable(parts)
    ]
    if any(candidate.name == "norm" for candidate in applicable):
        applicable = [candidate for candidate in applicable if candidate.name != "compile"]
    torch.backends.cudnn.benchmark = False
    builder.build_slot(applicable).step(*builder.example_batch)
