"""Builds a network from a checkpoint file, by matching the file's tensors to the architecture's."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import nn

from texbias.config.components import Component
from texbias.data.loading.augment import ChannelStatistics
from texbias.errors import InputError
from texbias.models.position_embedding import resample_position_embeddings
from texbias.models.readout import build_with_readout
from texbias.models.state_dict import EMA_PATTERN, StateDict, read_state_dicts, unwrap_key

# Keys that cannot affect the outputs: auxiliary heads, and the counters of AveragedModel and of profilers.
_TRAINING_ONLY_PATTERN = re.compile(r"(?i)^aux|(^|\.)(n_averaged|total_ops|total_params)$")

# The layers that self-supervised training adds to a backbone.
_PRETRAINING_PATTERN = re.compile(r"mask_token$|decoder|projector|projection_head|predictor")

_STATISTIC_PATTERNS = (re.compile(r"(^|[._])(mean|mu)$"), re.compile(r"(^|[._])(std|sigma)$"))

type Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class LoadedCheckpoint:
    model: nn.Module  # without a head, it returns features
    name: str  # FILE, or FILE:ENTRY
    has_head: bool
    statistics: ChannelStatistics | None  # of a normalisation layer that was saved with the network


@dataclass(frozen=True)
class _Match:
    """The tensors under one key prefix of a state dict, by the architecture's unwrapped keys."""

    saved: StateDict
    prefix: str
    tensors: Tensors
    other_tensors: Tensors
    output_count: int | None  # None without a head
    problem: str  # empty if the tensors fit

    def has_same_tensors(self, other: "_Match") -> bool:
        return self.tensors.keys() == other.tensors.keys() and all(
            torch.equal(tensor, other.tensors[name]) for name, tensor in self.tensors.items()
        )


def load_checkpoint(path: str, arch: str | Component, resolution: int, readout: str = "none") -> nn.Module:
    """Load a whole network, with its head."""
    checkpoint = match_checkpoint(path, "", arch, resolution, readout)
    if not checkpoint.has_head:
        raise InputError(f"{path} does not match arch={arch}: it has no weights for the head.")
    return checkpoint.model


def match_checkpoint(
    path: str,
    entry: str,
    arch: str | Component,
    resolution: int,
    readout: str = "none",
    resample: bool = False,
) -> LoadedCheckpoint:
    """Load the one set of weights that fits `arch`. With `resample`, it may be of another resolution."""
    groups, closest = read_state_dicts(path, entry), None
    matcher = _Matcher(arch, resolution, readout, resample)
    for group in groups:
        matches = [match for saved in group for match in matcher.iterate_matches(saved)]
        closest = closest or max(matches, key=matcher.count_shared_keys)
        fitting: list[_Match] = []
        for match in sorted(matches, key=lambda match: len(match.prefix)):
            if not match.problem and not any(map(match.has_same_tensors, fitting)):
                fitting.append(match)
        if len(fitting) > 1:
            choices = " or ".join(match.saved.get_name(match.prefix) for match in fitting)
            raise InputError(
                f"{path} has {len(fitting)} sets of weights that fit arch={arch}. Give {choices}."
            )
        if fitting:
            match = fitting[0]
            _check_other_tensors(match)
            has_head = match.output_count is not None
            return LoadedCheckpoint(matcher.load(match), match.saved.name, has_head, _find_statistics(match))
    assert closest is not None
    raise closest.saved.create_error(f"does not match arch={arch}: it {closest.problem}")


class _Matcher:
    def __init__(self, arch: str | Component, resolution: int, readout: str, resample: bool) -> None:
        build_network = partial(build_with_readout, arch, resolution=resolution, readout=readout)
        self._build_network, self._resample = cache(build_network), resample
        model = self._build_network(2)
        two_outputs, three_outputs = model.state_dict(), build_network(3).state_dict()
        self._names = {unwrap_key(name): name for name in two_outputs}
        self._head_keys = [
            key
            for key, name in self._names.items()
            if two_outputs[name].shape[:1] != three_outputs[name].shape[:1]
        ]
        self._head_layers = {self._names[key].rpartition(".")[0] for key in self._head_keys} - {""}
        self._head_prefixes = tuple(f"{unwrap_key(layer)}." for layer in self._head_layers)
        # Earlier releases of a library may have saved the buffers that it now computes.
        self._buffer_keys = {unwrap_key(name) for name, _ in model.named_buffers()}

    def count_shared_keys(self, match: _Match) -> int:
        return len(match.tensors.keys() & self._names.keys())

    def iterate_matches(self, saved: StateDict) -> Iterator[_Match]:
        """Try each prefix under which `saved` has many of the architecture's keys."""
        tensors = {unwrap_key(name): tensor for name, tensor in saved.tensors.items()}
        key_counts = Counter(
            key[:index]
            for key in tensors
            for index in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
            if self._restore_key(key[index:]) in self._names
            and key[:index].startswith(saved.key_prefix or "")
        )
        min_count = max(key_counts.values(), default=0) / 2
        prefixes = [prefix for prefix, count in key_counts.items() if count >= min_count]
        for prefix in prefixes or [saved.key_prefix or ""]:
            yield self._match_prefix(saved, tensors, prefix)

    def _restore_key(self, key: str) -> str:
        """Before torch 0.4 a layer's name could contain a dot, as in DenseNet's `norm.1`, now `norm1`."""
        joined = re.sub(r"(?<=[a-z])\.(\d+\.\w+)$", r"\1", key)
        return joined if key not in self._names and joined in self._names else key

    def _match_prefix(self, saved: StateDict, tensors: Tensors, prefix: str) -> _Match:
        inside = {
            key: self._restore_key(key.removeprefix(prefix)) for key in tensors if key.startswith(prefix)
        }
        state = {key: tensors[saved_key] for saved_key, key in inside.items()}
        head_keys = [key for key in self._head_keys if key in state and state[key].ndim]
        has_head = bool(head_keys) or not self._head_layers
        output_count = len(state[head_keys[-1]]) if head_keys else 2
        state = {key: tensor for key, tensor in state.items() if not self._is_ignored(key, tensor, has_head)}
        other_tensors = {key: tensor for key, tensor in tensors.items() if inside.get(key) not in state}

        required = [
            key
            for key in self._names
            if not key.endswith("num_batches_tracked")
            and (has_head or not key.startswith(self._head_prefixes))
        ]
        problem = _describe_keys("is missing key", [key for key in required if key not in state])
        problem = problem or _describe_keys("has unexpected key", [k for k in state if k not in self._names])
        if not problem:
            model = self._build_network(output_count)
            state = resample_position_embeddings(model, state) if self._resample else state
            expected = model.state_dict()
            mismatches = [key for key in state if state[key].shape != expected[self._names[key]].shape]
            problem = _describe_keys("has a different shape for", mismatches)
        return _Match(saved, prefix, state, other_tensors, output_count if has_head else None, problem)

    def _is_ignored(self, key: str, tensor: torch.Tensor, has_head: bool) -> bool:
        if not has_head and key.startswith(self._head_prefixes):
            return True
        return key not in self._names and bool(
            key in self._buffer_keys
            or _TRAINING_ONLY_PATTERN.search(key)
            or (not has_head and _PRETRAINING_PATTERN.match(key))
            or any(_is_statistic(pattern, key, tensor) for pattern in _STATISTIC_PATTERNS)
        )

    def load(self, match: _Match) -> nn.Module:
        model = self._build_network(2 if match.output_count is None else match.output_count)
        model.load_state_dict(model.state_dict() | {self._names[k]: v for k, v in match.tensors.items()})
        for layer in self._head_layers if match.output_count is None else ():
            model.set_submodule(layer, nn.Identity())
        return model


def _describe_keys(description: str, keys: list[str]) -> str:
    suffix = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
    return f"{description} {keys[0]}{suffix}" if keys else ""


def _check_other_tensors(match: _Match) -> None:
    """Refuse to omit weights that may replace or follow those of `match`, unless the user selected these."""
    if match.saved.key_prefix is not None or not match.prefix:
        return
    matched_shapes = {key: tensor.shape for key, tensor in match.tensors.items()}
    for key, tensor in match.other_tensors.items():
        is_copy = any(key.endswith(f".{name}") for name in matched_shapes)
        follows_head = not is_copy and tensor.ndim == 2 and tensor.shape[1] == match.output_count
        is_average = tensor.ndim > 1 and EMA_PATTERN.search(key) and not EMA_PATTERN.search(match.prefix)
        if follows_head or (is_average and not _has_equal_tensor(match.tensors, tensor)):
            raise InputError(
                f"{match.saved.name} has the key {key} beside the architecture's, which may belong to the "
                f"trained network. To omit it, give {match.saved.get_name(match.prefix)}."
            )


def _has_equal_tensor(tensors: Mapping[str, torch.Tensor], tensor: torch.Tensor) -> bool:
    return any(torch.equal(tensor, other) for other in tensors.values())


def _is_statistic(pattern: re.Pattern[str], key: str, tensor: torch.Tensor) -> bool:
    return tensor.numel() == 3 and bool(pattern.search(key)) and not key.endswith("running_mean")


def _find_statistics(match: _Match) -> ChannelStatistics | None:
    """Return the mean and standard deviation of an input normalisation layer, if one was saved."""
    means, stds = (
        {
            tuple(round(value, 6) for value in tensor.flatten().tolist())
            for key, tensor in match.other_tensors.items()
            if _is_statistic(pattern, key, tensor)
        }
        for pattern in _STATISTIC_PATTERNS
    )
    if not (means or stds):
        return None
    if len(means) != 1 or len(stds) != 1 or not all(0 <= x <= 1 for x in (*min(means), *min(stds))):
        raise InputError(
            f"{match.saved.name} has a normalisation layer, but not one mean and one standard deviation for "
            f"pixels from 0 to 1: the means are {sorted(means)}, and the deviations {sorted(stds)}."
        )
    return means.pop(), stds.pop()
