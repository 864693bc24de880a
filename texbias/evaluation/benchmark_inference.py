"""Computing networks' decisions on a benchmark's images, and storing them for later commands."""

import hashlib
import io
import pickle
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from tqdm import tqdm

from texbias.errors import InputError
from texbias.evaluation.model_resolver import NamedClassifier
from texbias.io.digests import compute_file_digest, compute_fingerprint
from texbias.io.files import stage_atomic_write
from texbias.measures.image_sets import Benchmark, OutputClasses, iterate_batches
from texbias.models.classifier import InferenceModel, resolve_output_classes

# The number of images in one task of a worker.
SHARD_SIZE = 320


class WorkerPool(Protocol):
    def should_distribute(self, estimated_seconds: float) -> bool:
        """Whether to use the workers for a network that would take this long in the calling process."""

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        """Start `function` in a worker. The returned function waits for its result."""


@dataclass
class NetworkDecisions:
    columns: dict[str, Any]  # the network's name as `model`, and its other properties
    output_classes: OutputClasses
    decisions: dict[str, np.ndarray] = field(default_factory=dict)  # by image set


@dataclass
class _PendingNetwork:
    """It holds no reference to a network that workers compute."""

    result: NetworkDecisions
    shards: dict[str, tuple[Path, list[Callable[[], np.ndarray]]]]  # by image set, with the path to store at
    model_path: Path | None = None


def compute_decisions(
    models: Iterable[NamedClassifier],
    benchmark: Benchmark,
    cache_directory: Path,
    pool: WorkerPool | None = None,
) -> list[NetworkDecisions]:
    """Load one network at a time. Workers compute a network while this process loads the next."""
    results: list[NetworkDecisions] = []
    cache_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_directory, prefix=".networks-") as directory:
        scheduler, previous = _Scheduler(benchmark, cache_directory, Path(directory), pool), None
        for pending in map(scheduler.start_network, models):
            results.append(pending.result)
            if previous:
                _collect_decisions(previous)
            if not (previous := pending if pending.model_path else None):
                _collect_decisions(pending)
        if previous:
            _collect_decisions(previous)
    return results


class _Scheduler:
    def __init__(
        self, benchmark: Benchmark, cache_directory: Path, model_directory: Path, pool: WorkerPool | None
    ) -> None:
        self._benchmark, self._pool, self._model_directory = benchmark, pool, model_directory.absolute()
        self._decisions_directory = cache_directory / "decisions"
        self._stage_images = cache(lambda name: benchmark.image_sets[name].stage(cache_directory).path)

    def start_network(self, model: NamedClassifier) -> _PendingNetwork:
        benchmark, classifier = self._benchmark, model.classifier
        try:
            network = InferenceModel(classifier)
            classes = resolve_output_classes(classifier.classes, network.output_count)
            benchmark.check_classes(classes)
            fingerprint, seconds_per_image = _fingerprint_network(network, classifier.resolution)
        except InputError as error:
            raise InputError(f"{model.name}: {error}") from error.__cause__
        pending = _PendingNetwork(NetworkDecisions(describe_network(model), classes), {})
        missing_paths = {}
        for name, image_set in benchmark.image_sets.items():
            key = compute_fingerprint(image_set.digests, [fingerprint, repr(classes)])
            if (decisions := _load_decisions(path := self._decisions_directory / f"{key}.npz")) is None:
                missing_paths[name] = path
            else:
                pending.result.decisions[name] = decisions

        seconds = seconds_per_image * sum(len(benchmark.image_sets[name]) for name in missing_paths)
        if missing_paths and self._pool and self._pool.should_distribute(seconds):
            pending.model_path = self._serialize_classifier(model)
        for name, path in missing_paths.items():
            rows, shards = range(len(benchmark.image_sets[name])), []
            for start in rows[::SHARD_SIZE]:
                arguments = self._stage_images(name), rows[start : start + SHARD_SIZE], classifier.resolution
                decide = partial(benchmark.decide, output_classes=classes)
                if self._pool and pending.model_path:
                    shards.append(
                        self._pool.submit(_decide_in_worker, pending.model_path, *arguments, decide)
                    )
                else:
                    shards.append(partial(_decide_shard, network, *arguments, decide))
            pending.shards[name] = path, shards
        return pending

    def _serialize_classifier(self, model: NamedClassifier) -> Path | None:
        """Return None if the network cannot be pickled, so that this process computes it."""
        import cloudpickle

        path = Path(tempfile.mkdtemp(dir=self._model_directory), "classifier.pickle")
        with suppress(pickle.PicklingError, TypeError, RuntimeError), path.open("wb") as file:
            cloudpickle.dump(model.classifier, file)
            return path
        return None


def describe_network(model: NamedClassifier) -> dict[str, Any]:
    columns = {"model": model.name, "resolution": model.classifier.resolution, **model.classifier.details}
    return columns | ({"weights": model.weights_name} if model.weights_name else {})


def _collect_decisions(pending: _PendingNetwork) -> None:
    name, total = pending.result.columns["model"], sum(len(shards) for _, shards in pending.shards.values())
    with tqdm(desc=name, total=total, unit="shard", leave=False, disable=None) as progress:
        while pending.shards:  # removing the shards frees the network
            image_set = next(iter(pending.shards))
            (path, shards), parts = pending.shards.pop(image_set), []
            for get_decisions in shards:
                try:
                    parts.append(get_decisions())
                except InputError as error:
                    raise InputError(f"{name}: {error}") from None
                progress.update()
            pending.result.decisions[image_set] = np.concatenate(parts)
            with stage_atomic_write(path) as temporary_path:
                np.savez_compressed(temporary_path, decisions=pending.result.decisions[image_set])
    if pending.model_path:
        pending.model_path.unlink()


def _load_decisions(path: Path) -> np.ndarray | None:
    """Return None if the file is missing or damaged. Its ZIP container has a checksum."""
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # zlib and NumPy raise many types
        return np.load(io.BytesIO(archive.read("decisions.npy")))
    return None


def _fingerprint_network(network: InferenceModel, resolution: int) -> tuple[str, float]:
    """Hash the weights, the modules and their source files, and the logits of fixed images.

    The logits cover what the rest cannot: preprocessing, plain attributes, imported code and the device.
    Also return the seconds per image.
    """
    model, hasher = network.model, hashlib.sha256(f"{resolution} {network.model!r}".encode())
    noise = torch.rand(2, resolution, resolution, 3, generator=torch.Generator().manual_seed(0))
    ramp = torch.linspace(0, 1, resolution)[:, None, None].expand_as(noise[0])
    pixels = (255 * torch.stack([noise[0], noise[1].round(), ramp, 1 - ramp * noise[0]])).to(torch.uint8)
    start_time = time.perf_counter()
    logits = network(pixels).cpu()
    seconds = (time.perf_counter() - start_time) / len(pixels)
    for tensor in (logits, *model.parameters(), *model.buffers()):
        hasher.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    for module_name in sorted({type(module).__module__ for module in model.modules()}):
        if Path(file := getattr(sys.modules.get(module_name), "__file__", None) or "").is_file():
            hasher.update(str(compute_file_digest(file)).encode())
    return hasher.hexdigest(), seconds


def _decide_shard(
    network: InferenceModel,
    path: Path,
    rows: range,
    resolution: int,
    decide: Callable[[torch.Tensor], np.ndarray],
) -> np.ndarray:
    batches = iterate_batches(path, rows, resolution, network.device)
    return decide(torch.cat([network(pixels).cpu() for pixels in batches]))


# A worker's current network, by the path of its pickle.
_worker_networks: dict[Path, InferenceModel] = {}


def _decide_in_worker(model_path: Path, *arguments: Any) -> np.ndarray:
    if model_path not in _worker_networks:
        _worker_networks.clear()
        with model_path.open("rb") as file:  # this command wrote it, in a private directory
            _worker_networks[model_path] = InferenceModel(pickle.load(file))
    return _decide_shard(_worker_networks[model_path], *arguments)
