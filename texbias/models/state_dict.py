"""Listing the state dicts in a checkpoint file."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import fsspec
import safetensors.torch
import torch

from texbias.errors import InputError, suggest_names
from texbias.models.torch_file import load_torch_file

# The keys under which training scripts save the weights, next to the optimiser's state and other data.
_STANDARD_ENTRIES = ("state_dict", "model_state_dict", "model", "net")

# Matches a whole word of a key: model_ema, ema_state_dict and modelEMA, but not schema.
EMA_PATTERN = re.compile(r"(?<![a-z])ema(?![a-z])|Ema(?![a-z])|EMA")


@dataclass(frozen=True)
class StateDict:
    tensors: Mapping[str, torch.Tensor]
    path: str
    entry: str = ""  # the keys that lead to it, joined by dots
    other_entries: tuple[str, ...] = ()
    is_named: bool = False  # whether the user named the entry, or the file has several
    key_prefix: str | None = None  # set if the user named one network among those in `tensors`

    @property
    def name(self) -> str:
        return self.get_name(self.key_prefix or "") if self.is_named else self.path

    def get_name(self, key_prefix: str) -> str:
        """Return the FILE:ENTRY that selects the keys under `key_prefix`."""
        entry = f"{self.entry}.{key_prefix}".strip(".")
        return f"{self.path}:{entry}" if entry else self.path

    def create_error(self, problem: str) -> InputError:
        alternatives = " or ".join(f"{self.path}:{entry}" for entry in self.other_entries[:5])
        hint = f" For other weights, give {alternatives}." if alternatives else ""
        return InputError(f"{self.name} {problem}.{hint}")


def read_state_dicts(path: str, entry: str = "") -> list[list[StateDict]]:
    """Return the candidates for a network's weights, in groups of descending precedence.

    `entry` or else the EMA weights are the only candidates. A standard entry has precedence over the rest.
    """
    content = _load_file(path)
    content = dict(enumerate(content)) if isinstance(content, list | tuple) else content
    children = {str(name): value for name, value in content.items()} if isinstance(content, Mapping) else {}
    found = dict(_iterate_state_dicts(children, ""))
    if "" in found and not found.keys().isdisjoint(_STANDARD_ENTRIES):
        del found[""]  # metrics that were saved as tensors
    states = [
        StateDict(
            tensors,
            path,
            name,
            tuple(other for other in found if other and other != name),
            is_named=any(other not in ("", name) and "." not in other for other in found)
            or name.partition(".")[0] not in _STANDARD_ENTRIES,
        )
        for name, tensors in found.items()
    ]
    if entry:
        return [_select_entry(states, path, entry)]

    # EMA weights in an unknown layout count too, so that the raw weights never silently replace them.
    ema_names = [name for name, value in children.items() if EMA_PATTERN.search(name) and _has_tensors(value)]
    if len(ema_names) > 1:
        choices = " or ".join(f"{path}:{name}" for name in ema_names)
        raise InputError(f"{path} has {len(ema_names)} sets of EMA weights. Give {choices}.")
    if ema_names:
        if ema_states := _select_nested(states, ema_names[0]):
            return [ema_states]
        raise StateDict({}, path, ema_names[0], tuple(found), True).create_error("is not a state dict")
    if not states:
        raise InputError(f"{path} is not a state dict, and contains none.")
    standard_names = sorted(_STANDARD_ENTRIES, key=lambda name: name not in found)  # nested ones last
    standard = next(filter(None, (_select_nested(states, name) for name in standard_names)), [])
    return [group for group in (standard, states) if group]


def _select_nested(states: list[StateDict], entry: str) -> list[StateDict]:
    """A single state dict under `entry`, as in {"module": state_dict, "decay": 0.999}, takes its name."""
    nested = [state for state in states if f"{state.entry}.".startswith(f"{entry}.")]
    return [replace(nested[0], entry=entry)] if len(nested) == 1 else nested


def _select_entry(states: list[StateDict], path: str, entry: str) -> list[StateDict]:
    """`entry` names a state dict, and may continue with a prefix of its keys."""
    selected = _select_nested(states, entry)
    for state in states if not selected else ():
        parts = state.entry.split(".")
        for parent in (".".join(parts[:count]) + "." for count in range(len(parts), 0, -1)):
            prefix = entry.removeprefix(parent)
            if (prefix != entry or not state.entry) and any(
                unwrap_key(name).startswith(f"{prefix}.") for name in state.tensors
            ):
                selected.append(replace(state, key_prefix=f"{prefix}."))
                break
    if not selected:
        suggestion = suggest_names(entry, [state.entry for state in states if state.entry])
        raise InputError(f"{path} has no state dict under {entry!r}.{suggestion}")
    return [replace(state, is_named=True) for state in selected]


def unwrap_key(name: str) -> str:
    """Remove the parts that DataParallel, AveragedModel and torch.compile add to a key."""
    # Anywhere in the name: PyTorch's ImageNet example wraps only the `features` of AlexNet and VGG.
    return ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))


def _iterate_state_dicts(
    mapping: Mapping[Any, Any], entry: str, depth: int = 3
) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    """Yield each mapping whose values are mostly tensors. An optimiser's state has integer keys."""
    items = {name: value for name, value in mapping.items() if isinstance(name, str)}
    tensors = {name: value for name, value in items.items() if torch.is_tensor(value)}
    if 2 * len(tensors) > len(items):
        yield entry, tensors
    for name, value in items.items():
        if depth and isinstance(value, Mapping):
            yield from _iterate_state_dicts(value, f"{entry}.{name}" if entry else name, depth - 1)


def _has_tensors(value: Any, depth: int = 2) -> bool:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return any(torch.is_tensor(item) or (depth and _has_tensors(item, depth - 1)) for item in items)


def _load_file(path: str) -> Any:
    try:
        with fsspec.open(path, "rb", expand=False) as file:
            if Path(path).suffix == ".safetensors":
                return safetensors.torch.load(file.read())
            return load_torch_file(file)
    except OSError as error:
        raise InputError(f"Cannot read the weights {path}: {error.strerror or error}.") from None
    except Exception as error:  # a damaged or rejected file raises many exception types
        rejected = re.search(r"(?:GLOBAL|The global) ([\w.]+)", str(error))
        raise InputError(
            f"{path} is damaged, or contains Python objects{f' such as {rejected[1]}' if rejected else ''}, "
            "which could run code and are not loaded. "
            "Save the weights with torch.save(model.state_dict(), path)."
        ) from None
