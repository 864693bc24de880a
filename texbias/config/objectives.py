"""The registry of built-in objectives. It imports none of them, so that a key needs no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from texbias.errors import InputError


class ObjectiveSpec(NamedTuple):
    target: str  # the `Objective` subclass, as module:name within texbias.training.objectives
    uses_labels: bool
    # Arguments that are paths. The key has their content instead, as the argument `files_digest`.
    file_arguments: tuple[str, ...] = ()

    @property
    def class_name(self) -> str:
        return f"texbias.training.objectives.{self.target}"


# A key omits the arguments that are at their defaults, so an objective's defaults must never change.
BUILTIN_OBJECTIVES = {
    "supervised": ObjectiveSpec("supervised:Supervised", uses_labels=True),
    "rotation": ObjectiveSpec("supervised:Rotation", uses_labels=False),
    "exemplar": ObjectiveSpec("exemplar:Exemplar", uses_labels=False),
    "bigbigan": ObjectiveSpec("bigbigan:BigBiGAN", uses_labels=False),
    "simclr": ObjectiveSpec("simclr:SimCLR", uses_labels=False),
    "dino": ObjectiveSpec("dino:DINO", uses_labels=False),
    "adversarial": ObjectiveSpec("adversarial:Adversarial", uses_labels=True),
    "debiased": ObjectiveSpec("debiased:Debiased", uses_labels=True, file_arguments=("decoder", "encoder")),
}


def may_use_labels(objective: str) -> bool:
    """A user's objective always may: its code is not inspected."""
    return objective not in BUILTIN_OBJECTIVES or BUILTIN_OBJECTIVES[objective].uses_labels


def compute_files_digest(files: Mapping[str, object]) -> str:
    """Hash the content of an objective's file arguments, which are given by name. Unset ones are None."""
    from texbias.io.digests import compute_file_digest, format_digest

    digests = []
    for name, path in files.items():
        if path is not None:
            if not Path(str(path)).is_file():
                raise InputError(
                    f"objective.{name}={path} is not a file. Each worker must be able to read it."
                )
            digests.append(f"{name}-{format_digest(compute_file_digest(str(path)))}")
    return "-".join(digests)
