"""The messages between the driver and its workers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from texbias.config.options import Options
from texbias.config.recipe import Recipe
from texbias.data.loading.staging import StagedDataset
from texbias.data.loading.stimulus_pixels import StagedStimuli
from texbias.data.loading.store import PixelFile
from texbias.execution.file_transfer import RemoteFile
from texbias.io.paths import StoragePath
from texbias.storage.result import MetricCurve, Result
from texbias.storage.reuse import ReuseRequirements
from texbias.storage.run_storage import RunStorage
from texbias.training.step_config import StepConfig

if TYPE_CHECKING:  # these import torch, which the driver does not need
    from texbias.data.loading.augment import ChannelStatistics
    from texbias.training.loop import TrainingRun

REPORT_INTERVAL_SECONDS = 1.0


def create_training_run(*arguments: Any) -> TrainingRun:
    from texbias.training.loop import TrainingRun

    return TrainingRun(*arguments)


@dataclass(frozen=True)
class WorkerContext:
    """The state that all runs of a sweep share. It is sent to each actor once."""

    datasets: dict[str, StagedDataset]
    stimuli: StagedStimuli
    storage: RunStorage
    device_type: str
    options: Options
    serialized_objects: bytes  # the components that have no importable module, from `serialize_objects`
    ood_images: PixelFile | None = None  # out-of-distribution images
    prune_threshold: float = 0
    run_class: Callable[..., TrainingRun] = create_training_run
    # On a cluster: the staged files for the other nodes, and a file that verifies shared storage.
    driver_node_id: str = ""
    remote_files: dict[Path, RemoteFile] = field(default_factory=dict)
    probe_path: StoragePath | None = None


@dataclass(frozen=True)
class Task:
    key: str
    recipe: Recipe
    data_fingerprint: str
    step_config: StepConfig
    is_score_only: bool = False
    requirements: ReuseRequirements = field(default_factory=ReuseRequirements)
    is_parent: bool = False  # its children are dispatched after it ends
    init_key: str | None = None  # the key of the initial weights
    init_statistics: ChannelStatistics | None = None  # the normalisation of the initial weights
    code_fingerprints: Mapping[str, str] = field(default_factory=dict)  # of user components, by name
    planned_steps: int = 0  # per worker, summed over the sweep's runs with this `step_config`

    @property
    def rank_count(self) -> int:
        """The number of devices that the task occupies. Scoring takes one."""
        return self.recipe.gpus if self.planned_steps else 1

    @property
    def group_key(self) -> tuple[object, ...]:
        """Tasks with equal keys share images and CUDA graphs, so one trial may contain several."""
        return self.data_fingerprint, self.step_config, self.recipe.labeling, self.planned_steps > 0


@dataclass(frozen=True, repr=False)
class TaskBatch:
    """A trial's tasks. The wrapper prevents Tune from copying and printing them with the trial's config."""

    tasks: list[Task]

    def __deepcopy__(self, memo: object) -> TaskBatch:
        return self


@dataclass(frozen=True)
class TaskUpdate:
    key: str
    step: int
    curve_points: MetricCurve = field(default_factory=list)  # the points since the last update
    is_first: bool = False  # the first update of an attempt
    result: Result | None = None
    result_origin: str = ""  # "trained", "rescored" or "copied"
    warning: str = ""  # if set, all other fields are ignored
    measure_traceback: str = ""  # set if a measure raised; the training is already stored


@dataclass(frozen=True)
class WorkerReport:
    updates: list[TaskUpdate]
    slot_count: int  # the number of runs in this group that the worker trains concurrently
    fatal_error: str | None = None  # stops the sweep with this message
    ending_count: int = 0  # the unreported runs that have released their slots, or will within seconds
