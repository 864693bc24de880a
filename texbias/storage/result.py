"""A run's result. Workers write it, and the driver logs it."""

import dataclasses
import json
import sys
from collections.abc import Mapping
from typing import Literal

from texbias.config.measures import SUPPRESSION_METRICS
from texbias.errors import InputError

FORMAT_VERSION = 1

# The metrics of each evaluation.
EVALUATION_METRICS = (
    "val_accuracy",
    "task_accuracy",
    "shape_bias",
    "shape_accuracy",
    "texture_accuracy",
    "shape_hits",
    "texture_hits",
    "stimuli_scored",
)
BEST_METRICS = {f"best_{name}": name for name in EVALUATION_METRICS if name != "stimuli_scored"}


# The labeling schemes' metrics. `*_readout` is 1 if a linear readout, not the head, predicted the factor.
TASK_METRICS = (
    *(f"{task}_task_{score}" for task in ("shape", "texture", "granular") for score in ("accuracy", "f1")),
    *("shape_task_readout", "texture_task_readout"),
)

# Excludes the metrics of representation measures and of users' measures, whose names are not fixed.
METRIC_NAMES = (
    *EVALUATION_METRICS,
    *SUPPRESSION_METRICS,
    "train_loss",
    *BEST_METRICS,
    "best_step",
    "images_per_second",
    "seconds",
    *TASK_METRICS,
    "holdout_accuracy",
    "ood_auroc",
    "learning_rate",
)
CUE_CONFLICT_METRICS = {prefix + name for name in EVALUATION_METRICS[2:] for prefix in ("", "best_")}

# In a result's environment: the three channel means, then the three standard deviations.
NORMALISATION_KEY = "normalisation"

# In a result's environment, since 0.4.0. One key can have several trainings, each with its own id.
TRAINING_ID_KEY = "training_id"
WEIGHTS_DIGEST_KEY, NO_WEIGHTS_DIGEST = "weights_digest", "none"
PARENT_DIGEST_KEY = "parent_weights_digest"  # absent if the parent is from before 0.4.0
RERUN_KEY = "rerun"  # the start time of the `--rerun` that it belongs to

# Increment this when a fix changes scores but not training. Sweeps then rescore runs from saved weights.
# Revision 1 is that of GPUs before 0.3.0, which scored with TF32 convolutions.
SCORING_REVISION = "2"
# In the environment of a training since 0.5.0, which guards against oneDNN's faulty bfloat16 weight gradient.
GUARDED_CONVOLUTIONS_KEY = "guarded_convolutions"
DECODING_REVISION_KEY = "decoding_revision"

ResultStatus = Literal["finished", "diverged", "pruned"]

# (step, metrics) pairs.
MetricCurve = list[tuple[int, dict[str, float]]]


def parse_normalisation(environment: Mapping[str, str]) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """Return a run's normalisation mean and standard deviation. None stands for ImageNet's."""
    numbers = tuple(map(float, environment.get(NORMALISATION_KEY, "").split()))
    return (numbers[:3], numbers[3:]) if numbers else None


def get_scoring_tags(decoding_revision: str) -> dict[str, str]:
    """Return the environment entries that record scoring. `decoding_revision` is that of the stimuli."""
    tags = {"scoring_revision": SCORING_REVISION}
    return tags | {DECODING_REVISION_KEY: decoding_revision} if decoding_revision else tags


def has_current_scores(environment: Mapping[str, str], decoding_revision: str) -> bool:
    revision = environment.get("scoring_revision", "1" if is_from_gpu(environment) else "2")
    return (revision, environment.get(DECODING_REVISION_KEY, "")) == (SCORING_REVISION, decoding_revision)


def is_from_gpu(environment: Mapping[str, str]) -> bool:
    return not environment.get("device", "CPU").startswith("CPU")


def get_device_share(environment: Mapping[str, str]) -> float:
    """Return how many devices a training occupied: a fraction if runs shared one."""
    return int(environment.get("rank_count", 1)) / int(environment.get("runs_at_once", 1))


def is_damaged_json(content: bytes) -> bool:
    """Whether a result's file is truncated or contains NUL bytes. Much faster than parsing it."""
    return b"\0" in content or not content.rstrip().endswith(b"}}")


def check_format_version(version: object, path: object) -> None:
    """Raise InputError for a newer format. Callers treat a ValueError as damage, and would retrain."""
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this texbias reads format {FORMAT_VERSION}. Upgrade texbias."
        )
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has the invalid format {version!r}.")


@dataclasses.dataclass(frozen=True)
class Result:
    status: ResultStatus
    curve: MetricCurve  # its last point holds the final metrics
    decisions: list[str]  # one per stimulus, sorted by stimulus name
    outputs: list[str]  # the class of each output of the head
    environment: dict[str, str]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT_VERSION, **vars(self)})

    @staticmethod
    def from_json(text: str | bytes, path: object = "A result") -> "Result":
        """Raises ValueError if `text` is damaged. `path` names it in errors."""
        fields = json.loads(text)
        try:
            check_format_version(fields.pop("format"), path)
            curve, decisions = map(tuple, fields["curve"]), map(sys.intern, fields["decisions"])
            return Result(**fields | {"curve": list(curve), "decisions": list(decisions)})
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a result: {error!r}") from None
