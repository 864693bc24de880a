"""The measures inside a network, on a small and a ten times larger input, against a plain implementation.

Each task runs in a separate process, on one thread. Activations are random, in ResNet-50's sizes.
"""

import itertools
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks.rows import BenchmarkRow, make_row
from texbias.measures import adaba, factors, neighbours, probe_training, probes
from texbias.measures.disk_matrix import DiskMatrix
from texbias.measures.stylized_pairs import StylizedPairs
from texbias.models.blocks import list_block_names
from texbias.models.build import build_model
from texbias.models.classifier import Classifier
from texbias.models.layers import LayerReader

POOLED_SIZE, PRE_POOL_SIZE, DEEP_SIZE, GRAM_SIZE = 2048, 100_352, 200_704, 256 * 257 // 2

# The function to time, with its input prepared. If it does only a fraction of the work, it returns that.
Task = Callable[[], object]


def run_benchmark(only: str) -> list[BenchmarkRow]:
    cases: list[tuple[str, Callable[[int, bool], Task], int, bool]] = [
        ("probes, 1,280 stimuli of {:,} values", _prepare_probes, PRE_POOL_SIZE // 10, True),
        ("probes, 1,280 stimuli of {:,} values", _prepare_probes, PRE_POOL_SIZE, True),
        ("neighbours, {:,} stimuli", _prepare_neighbours, 1280, True),
        ("neighbours, {:,} stimuli", _prepare_neighbours, 12_800, False),
        ("Islam et al., {:,} stimuli", _prepare_islam, 1280, True),
        ("Islam et al., {:,} stimuli", _prepare_islam, 12_800, False),
        ("AdaBA's mining, {:,} images", _prepare_mining, 1000, True),
        ("AdaBA's mining, {:,} images", _prepare_mining, 10_000, False),
        ("CKA of two ResNet-18, {:,} images of 64 px", _prepare_cka, 256, True),
        ("CKA of two ResNet-18, {:,} images of 64 px", _prepare_cka, 2560, True),
    ]
    rows = []
    for template, prepare, size, has_peer in cases:
        if only.lower() in (name := template.format(size)).lower():
            seconds, memory = _measure_in_subprocess(prepare, size, False)
            peer_seconds, peer_memory = (
                _measure_in_subprocess(prepare, size, True) if has_peer else (None, None)
            )
            rows.append(make_row(name, "CPU s", seconds, peer_seconds))
            rows.append(make_row(name, "peak GB", memory, peer_memory))
    return rows


def _measure_in_subprocess(
    prepare: Callable[[int, bool], Task], size: int, is_peer: bool
) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_task, prepare, size, is_peer).result()


def _measure_task(prepare: Callable[[int, bool], Task], size: int, is_peer: bool) -> tuple[float, float]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    task = prepare(size, is_peer)
    start_time = time.process_time()
    fraction = task()
    seconds = (time.process_time() - start_time) / (fraction if isinstance(fraction, float) else 1)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def _make_pairs(count: int) -> StylizedPairs:
    """Like Geirhos's: 16 classes of 10 shape and 3 texture exemplars, and 8 textures for each shape."""
    random = np.random.default_rng(0)
    shapes, textures = np.arange(count) // 8, random.integers(0, 48 * count // 1280, count)
    return StylizedPairs(*(labels.astype(str) for labels in (shapes % 16, textures % 16, shapes, textures)))


def _make_disk_matrix(count: int, width: int) -> DiskMatrix:
    matrix = DiskMatrix()
    for _ in range(count // 20):
        matrix.append(torch.rand(20, width))
    return matrix


def _prepare_probes(width: int, is_peer: bool) -> Task:
    features, pairs = _make_disk_matrix(1280, width), _make_pairs(1280)
    if not is_peer:
        return lambda: probes.evaluate_probes(features, pairs)
    is_conflict, is_val = pairs.shapes != pairs.textures, probes.make_validation_masks(pairs)[0]
    inputs, targets = features[:][is_conflict], torch.from_numpy(pairs.shapes[is_conflict].astype(int))
    train, val, layer = inputs[~is_val], inputs[is_val], torch.nn.Linear(width, 16)
    optimiser, epochs = torch.optim.Adam(layer.parameters(), 1e-4), 5

    def run_peer() -> float:
        for _ in range(epochs):
            for indices in torch.randperm(len(train)).split(probe_training.BATCH_SIZE):
                optimiser.zero_grad()
                F.cross_entropy(layer(train[indices]), targets[~is_val][indices]).backward()
                optimiser.step()
            with torch.no_grad():
                layer(val).argmax(1)
        count = 2 * 5 * (len(probes.LEARNING_RATES) + len(probes.WEIGHT_DECAYS))
        return epochs / (count * probe_training.EPOCHS)

    return run_peer


def _prepare_neighbours(count: int, is_peer: bool) -> Task:
    features, pairs = _make_disk_matrix(count, POOLED_SIZE), _make_pairs(count)
    if not is_peer:
        return lambda: neighbours.classify_by_neighbours(features, pairs)
    from sklearn.neighbors import KNeighborsClassifier

    def run_peer() -> None:
        values, is_conflict = features[:].numpy(), pairs.shapes != pairs.textures
        for index in np.flatnonzero(is_conflict):
            is_candidate = is_conflict & (pairs.shape_exemplars != pairs.shape_exemplars[index])
            is_candidate &= pairs.texture_exemplars != pairs.texture_exemplars[index]
            labels = (pairs.shapes == pairs.shapes[index]) + 2 * (pairs.textures == pairs.textures[index])
            KNeighborsClassifier(5).fit(values[is_candidate], labels[is_candidate]).predict(values[[index]])

    return run_peer


def _prepare_islam(count: int, is_peer: bool) -> Task:
    features, pairs = torch.rand(count, POOLED_SIZE), _make_pairs(count)

    def run_peer() -> None:
        for shared_labels, differing_labels in factors.get_factor_labels(pairs).values():
            is_pair = shared_labels[:, None] == shared_labels
            is_pair &= differing_labels[:, None] != differing_labels
            a, b = np.nonzero(is_pair)
            first, second = (values - values.mean(0) for values in (features[a], features[b]))
            torch.div((first * second).mean(0), first.square().mean(0))

    return run_peer if is_peer else lambda: factors.compute_islam_metrics(features, pairs)


def _prepare_mining(count: int, is_peer: bool) -> Task:
    if not is_peer:
        deep, grams = _make_disk_matrix(count, DEEP_SIZE), _make_disk_matrix(count, GRAM_SIZE)
        return lambda: adaba.mine_pairs(deep, grams, np.arange(count))
    matrices = [torch.rand(count, width) for width in (DEEP_SIZE, 256 * 256)]

    def run_peer() -> None:
        shape, texture = (torch.cdist(matrix, matrix) for matrix in matrices)
        for cost in (shape / texture, texture.square() / shape):
            cost.fill_diagonal_(torch.inf).argmin(1)

    return run_peer


def _prepare_cka(count: int, is_peer: bool) -> Task:
    from texbias.similarity import similarity

    directory, random = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    for index in range(count):
        image = Image.fromarray(random.integers(0, 256, (64, 64, 3), np.uint8))
        image.save(f"{directory.name}/a{index}-b1.png")
    models = [build_model("resnet18", 16, 64).eval() for _ in range(2)]

    def run_peer() -> None:
        pixels = np.stack([np.asarray(Image.open(file)) for file in Path(directory.name).iterdir()])
        grams = []
        for layers in (LayerReader.from_resolution(model, 64) for model in models):
            batches = torch.from_numpy(pixels).permute(0, 3, 1, 2).split(64)
            parts = [layers.read_activations(batch / 255, list_block_names(layers)) for batch in batches]
            values = (torch.cat([part[name] for part in parts]).flatten(1) for name in parts[0])
            centered = (matrix.sub_(matrix.mean(0)) for matrix in values)
            grams.append([matrix @ matrix.T for matrix in centered])
        for a, b in itertools.product(*grams):
            torch.div((a * b).sum(), a.norm() * b.norm())

    a, b = (Classifier(model, 64) for model in models)
    return run_peer if is_peer else lambda: similarity([(a, b)], stimuli=directory.name)
