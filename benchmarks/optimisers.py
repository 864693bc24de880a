"""One update of each built-in optimiser against torch's or timm's, on a GPU if there is one."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import torch
from timm.optim import Lamb, Lars, Muon, param_groups_weight_decay
from torch import nn

from benchmarks.rows import BenchmarkRow, make_row
from texbias.config.recipe import Recipe
from texbias.models.build import build_model
from texbias.training.kernels.selection import synchronize
from texbias.training.optimiser import Optimiser
from texbias.training.runtime.backend import Backend

_PEERS: dict[str, Callable[..., Any]] = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adamw": torch.optim.AdamW,
    "lamb": Lamb,
    "lars": partial(Lars, momentum=0.9),
    "muon": Muon,  # torch's takes no convolutions
}


def run_benchmark(archs: list[str], repeats: int) -> Iterator[BenchmarkRow]:
    torch.set_num_threads(1)
    backend = Backend(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    for arch in archs:
        model = build_model(arch, 1000, 224).to(backend.device)
        for algorithm, create_peer in _PEERS.items():
            models = copy.deepcopy(model), copy.deepcopy(model)
            optimiser = Optimiser(models[0], algorithm)
            optimiser.reset(Recipe(weight_decay=0.05))
            optimiser.set_learning_rate(1e-4)
            steps = optimiser.step, create_peer(param_groups_weight_decay(models[1], 0.05), lr=1e-4).step
            # In alternation, so that both see the same load. The first round allocates the peer's state.
            rounds = [list(map(_time_update, models, steps)) for _ in range(repeats + 1)][1:]
            milliseconds, peer_milliseconds = map(median, zip(*rounds, strict=True))
            unit = "ms" if backend.device.type == "cuda" else "CPU ms"
            yield make_row(f"{algorithm}, {arch}", unit, milliseconds, peer_milliseconds)


def _time_update(model: nn.Module, step: Callable[[], object]) -> float:
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter) - 0.5
    get_seconds = time.perf_counter if parameter.is_cuda else time.process_time
    synchronize(parameter.device)
    start_seconds = get_seconds()
    step()
    synchronize(parameter.device)
    return 1000 * (get_seconds() - start_seconds)
