"""The rule for reusing a stored training, which the planner and the workers share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from texbias.config.measures import MeasureRequest
from texbias.storage.result import (
    GUARDED_CONVOLUTIONS_KEY,
    PARENT_DIGEST_KEY,
    RERUN_KEY,
    TRAINING_ID_KEY,
    Result,
    has_current_scores,
    is_from_gpu,
)
from texbias.storage.tensor_files import FileStatus

RequiredWork = Literal["copy", "score", "train"]


@dataclass(frozen=True)
class StoredTraining:
    """One training of a key, as one result in the storage or one run in MLflow describes it."""

    status: str
    metrics: Mapping[str, float]  # at the last step
    environment: Mapping[str, str]
    has_same_stimuli: bool
    weights_status: FileStatus
    result: Result | None = None  # None until it is read from the run's artifacts
    run_id: str | None = None  # None if it is from the storage

    @property
    def has_id(self) -> bool:
        return TRAINING_ID_KEY in self.environment

    @property
    def id(self) -> str:
        """Results before 0.4.0 have no id, and are distinguished by their duration."""
        return self.environment.get(TRAINING_ID_KEY) or repr(self.metrics.get("seconds"))


@dataclass(frozen=True)
class ReuseRequirements:
    """A run's requirements on a stored training, apart from its key."""

    # A training that differs in one of these is never reused.
    is_plain: bool = False
    rerun_start_time: str = ""  # the training must belong to this `--rerun` or a later one
    parent_digest: str = ""
    requires_id: bool = False  # set for a child whose parent was retrained before 0.4.0
    has_narrow_convolution: bool = False  # its input is narrower than its stride

    decoding_revision: str = ""
    measure_request: MeasureRequest = field(default_factory=MeasureRequest)
    keeps_weights: bool = True  # damaged weights require retraining
    needs_weights: bool = False  # missing weights also require retraining

    preferred_id: str = ""
    follows_reruns: bool = False  # a later `--rerun` by any sweep takes precedence over `preferred_id`

    def get_mismatch(self, training: StoredTraining) -> str:
        """Return why `training` cannot be reused: "rerun", "plain", "gradients" or "parent". Else ""."""
        environment = training.environment
        if environment.get(RERUN_KEY, "") < self.rerun_start_time:
            return "rerun"
        is_plain = environment.get("fast_path") == "false"
        if is_plain != self.is_plain or (is_plain and _was_trained_with_tf32(environment)):
            return "plain"
        if self.has_narrow_convolution and _has_unguarded_convolutions(environment):
            return "gradients"
        if environment.get(PARENT_DIGEST_KEY, "") != self.parent_digest:
            return "parent"
        return "parent" if self.requires_id and not training.has_id else ""

    def has_outdated_scores(self, training: StoredTraining) -> bool:
        is_finished = training.status == "finished"
        return is_finished and not has_current_scores(training.environment, self.decoding_revision)

    def get_required_work(self, training: StoredTraining) -> RequiredWork:
        if self.get_mismatch(training):
            return "train"
        if training.status != "finished":
            return "copy"
        lacks_scores = not training.has_same_stimuli or bool(
            self.measure_request.get_missing_measures(training.status, training.metrics, training.environment)
        )
        if training.weights_status == "intact":
            return "score" if lacks_scores or self.has_outdated_scores(training) else "copy"
        must_replace = self.needs_weights or (self.keeps_weights and training.weights_status == "damaged")
        return "train" if lacks_scores or must_replace else "copy"

    def select_training(
        self, trainings: Iterable[StoredTraining]
    ) -> tuple[RequiredWork, StoredTraining | None]:
        """Return the required work and the training to reuse, if any. A tie selects the first."""

        def get_rank(candidate: tuple[RequiredWork, StoredTraining]) -> tuple[object, ...]:
            work, training = candidate
            is_preferred = training.id == self.preferred_id
            return (
                is_preferred and not self.follows_reruns,
                training.weights_status == "intact" or training.status != "finished",
                training.environment.get(RERUN_KEY, ""),
                is_preferred,
                work == "copy",
                not self.has_outdated_scores(training),
                training.has_same_stimuli,
                "best_shape_hits" in training.metrics,  # not a rescored result, so it has the full curve
            )

        candidates = ((self.get_required_work(training), training) for training in trainings)
        reusable = (candidate for candidate in candidates if candidate[0] != "train")
        return max(reusable, key=get_rank, default=("train", None))


def _has_unguarded_convolutions(environment: Mapping[str, str]) -> bool:
    is_affected = environment.get("precision") == "bfloat16" and not is_from_gpu(environment)
    return is_affected and GUARDED_CONVOLUTIONS_KEY not in environment


def _was_trained_with_tf32(environment: Mapping[str, str]) -> bool:
    return is_from_gpu(environment) and environment.get("version.texbias", "").startswith(("0.1.", "0.2."))
