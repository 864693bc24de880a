"""The measures that a sweep or an evaluation requests. Parsing them imports no torch."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from texbias.config.components import Component, compute_code_fingerprint
from texbias.errors import InputError, suggest_names


@dataclass(frozen=True)
class BuiltinMeasure:
    metric_prefixes: tuple[str, ...]  # users' measures cannot use them
    has_fraction_metrics: bool = False  # so tables show percentages
    uses_pairs: bool = False


# The values of `texbias eval --benchmark`.
BENCHMARK_NAMES = ("human", "suppression", "suppression-curves", "configural", "refined-bias")

HUMAN_MEASURE = "human"
_HUMAN_PREFIXES = (
    "human_ood_",
    "human_accuracy_difference",
    "human_observed_",
    "human_error_",
    "partial_human_",
)

# The measure NAME is the function `compute_metrics` of the module texbias.measures.NAME.
BUILTIN_MEASURES = {
    "probes": BuiltinMeasure(("probe_",), has_fraction_metrics=True),
    "neighbours": BuiltinMeasure(("neighbour_",), has_fraction_metrics=True),
    "dimensionality": BuiltinMeasure(("islam_", "adaba_"), uses_pairs=True),
    HUMAN_MEASURE: BuiltinMeasure(_HUMAN_PREFIXES),
    "robust_accuracy": BuiltinMeasure(("robust_accuracy/",), has_fraction_metrics=True),
}

SUPPRESSION_METRICS = ("shape_suppressed", "texture_suppressed", "colour_suppressed")

# Keys of a result's environment. The first lists the result's measures, separated by spaces.
MEASURES_TAG, OOD_FINGERPRINT_TAG = "measures", "ood_fingerprint"
# As JSON, the metric names of each measure that has a fingerprint, by its entry in MEASURES_TAG.
METRIC_NAMES_TAG = "measure_metrics"


def parse_measure(measure: Any) -> str:
    """Return the canonical spec of a measure, which is given as text, a Component or a function."""
    component = Component.parse(measure)
    name, *layers = (part.strip() for part in component.name.split(":"))
    name = name.lower().replace("neighbors", "neighbours")
    if name not in BUILTIN_MEASURES or (name == HUMAN_MEASURE and layers):  # a user's human.py
        if not component.is_user_defined:
            raise InputError(
                f"Unknown measure {component.name!r}.{suggest_names(name, BUILTIN_MEASURES)} "
                "Give your own measure as module:name."
            )
        return str(component)
    if callable(measure):
        raise InputError(f"The measure {component.name} is in a module named like a built-in one. Rename it.")
    arguments = dict(component.arguments)
    if "layers" in arguments:
        layers += str(arguments.pop("layers")).split(":")
    if not all(re.fullmatch(r"[\w-]+(\.[\w-]+)*", layer) for layer in layers):
        raise InputError(f"{str(measure)!r} must be NAME[:LAYER[:LAYER…]], as in {name}:layer3.4:features.")
    return str(Component(":".join([name, *dict.fromkeys(layers)]), **arguments))


def get_builtin_measure(spec: str) -> BuiltinMeasure | None:
    """Return None for a user's measure."""
    return None if spec.startswith(f"{HUMAN_MEASURE}:") else BUILTIN_MEASURES.get(re.split(r"[:(]", spec)[0])


def is_human_measure(spec: str) -> bool:
    """`spec` may also be an entry of MEASURES_TAG."""
    return re.split(r"[(@]", spec)[0] == HUMAN_MEASURE


def list_user_measure_names(specs: Iterable[str]) -> list[str]:
    """List the `module:name` of each user's measure in `specs`, once."""
    return list(dict.fromkeys(Component.parse(spec).name for spec in specs if not get_builtin_measure(spec)))


@dataclass(frozen=True)
class MeasureRequest:
    """What to compute from a run's final weights, in addition to the scores of every evaluation."""

    suppression: bool = False
    measure_specs: tuple[str, ...] = ()  # from `parse_measure`
    ood_fingerprint: str = ""  # of the out-of-distribution images

    # The (name, fingerprint) of each user's measure. By default, those of the current code.
    code_fingerprints: tuple[tuple[str, str], ...] = ()
    human_fingerprint: str = ""  # of the images and the people of the measure `human`

    def __post_init__(self) -> None:
        if self.measure_specs and not self.code_fingerprints:
            names = list_user_measure_names(self.measure_specs)
            vars(self)["code_fingerprints"] = tuple((name, compute_code_fingerprint(name)) for name in names)

    def __bool__(self) -> bool:
        return bool(self.suppression or self.measure_specs or self.ood_fingerprint)

    def get_versioned_spec(self, spec: str) -> str:
        """Return the entry of `spec` in MEASURES_TAG. It is SPEC@FINGERPRINT if it has a fingerprint."""
        fingerprints = {HUMAN_MEASURE: self.human_fingerprint, **dict(self.code_fingerprints)}
        fingerprint = fingerprints.get(spec.partition("(")[0])
        return f"{spec}@{fingerprint}" if fingerprint else spec

    def get_missing_measures(
        self, status: str, metrics: Mapping[str, float], environment: Mapping[str, str]
    ) -> "MeasureRequest":
        """Return the part of this request that a result lacks, or has from other code."""
        if status != "finished":
            return MeasureRequest()
        entries = environment.get(MEASURES_TAG, "").split()
        return MeasureRequest(
            self.suppression and SUPPRESSION_METRICS[0] not in metrics,
            tuple(spec for spec in self.measure_specs if self.get_versioned_spec(spec) not in entries),
            "" if self.ood_fingerprint == environment.get(OOD_FINGERPRINT_TAG) else self.ood_fingerprint,
            self.code_fingerprints,
            self.human_fingerprint,
        )

    def include_existing_measures(
        self, metrics: Mapping[str, float], environment: Mapping[str, str]
    ) -> "MeasureRequest":
        """Add a result's built-in measures. A worker lacks the code or the images of the other ones."""
        entries = environment.get(MEASURES_TAG, "").split()
        existing_specs = [
            spec for spec in entries if get_builtin_measure(spec) and not is_human_measure(spec)
        ]
        return replace(
            self,
            suppression=self.suppression or SUPPRESSION_METRICS[0] in metrics,
            measure_specs=tuple(dict.fromkeys([*existing_specs, *self.measure_specs])),
        )
