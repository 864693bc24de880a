"""Resolving the models that a user names: published weights, runs, checkpoints, modules and observers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from texbias.config.components import Component, unload_edited_modules
from texbias.config.fields import parse_field
from texbias.data.sources.observers import OBSERVER_FILE_SUFFIXES, Observer, read_observers
from texbias.errors import InputError
from texbias.evaluation.run_resolver import load_run_models
from texbias.models.checkpoint_name import parse_checkpoint_name
from texbias.models.model_name import (
    CONFIGURED_PREFIXES,
    LIBRARY_PREFIXES,
    find_library_name,
    is_function_name,
)

if TYPE_CHECKING:
    from texbias.models.checkpoint import LoadedCheckpoint
    from texbias.models.classifier import Classifier


@dataclass(frozen=True)
class CheckpointOptions:
    """The properties of a checkpoint that its file does not record, and the head to give a backbone."""

    arch: Any = None  # text, a Component or a function
    resolution: int = 224
    classes: Sequence[str] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    transform_input: bool | None = None
    readout: str | None = None  # linear or knn. By default linear, if decisions are required
    readout_images: int = 100  # the limit on training images of a class
    prompts: str | Path | None = None  # imagenet, superclasses or a file. By default imagenet
    readout_data: str | Path | None = None  # `evaluate` defaults it to its `data`
    readout_layout: Any = None

    def with_readout_data(self, data: str | Path | None, layout: Any) -> "CheckpointOptions":
        return self if self.readout_data else replace(self, readout_data=data, readout_layout=layout)

    def __post_init__(self) -> None:
        if self.readout not in (None, "linear", "knn"):
            raise InputError(f"--readout {self.readout} must be linear or knn.")
        if (
            self.prompts not in (None, "imagenet", "superclasses")
            and not Path(self.prompts or "").expanduser().is_file()
        ):
            raise InputError(f"--prompts {self.prompts} must be imagenet, superclasses or a file.")
        if self.readout_images < 1:
            raise InputError(f"--readout-images {self.readout_images} must be at least 1.")
        parse_field("resolution", self.resolution)
        if (self.mean is None) != (self.std is None):
            raise InputError("Give --mean and --std together.")
        channels = zip(self.mean or (), self.std or (), strict=True)
        if not all(0 <= mean <= 1 and 0 < std <= 1 for mean, std in channels):
            raise InputError("--mean and --std must be for pixels from 0 to 1, such as 0.5 0.5 0.5.")


class NamedClassifier(NamedTuple):
    name: str
    classifier: "Classifier"
    weights_name: str | None = None  # identifies the weights, if the caller chose `name`


def is_decisions_file(model: Any) -> bool:
    return isinstance(model, str | Path) and Path(model).suffix.lower() in OBSERVER_FILE_SUFFIXES


def resolve_model(
    model: Any, name: str | None, checkpoint: CheckpointOptions, out: Path, requires_classes: bool = False
) -> Iterable[NamedClassifier] | list[Observer]:
    """Return the networks or observers that `model` stands for. `name` replaces their default names."""
    if is_decisions_file(model):
        observers = read_observers(Path(model).expanduser())
        return [replace(observer, name=name or observer.name) for observer in observers]
    if isinstance(model, str | Path):
        models = load_named_models(str(model), checkpoint, out, requires_classes)
        return (NamedClassifier(name or label, classifier, name and label) for label, classifier in models)

    from torch import nn

    from texbias.evaluation.trained_model import TrainedModel
    from texbias.models.classifier import Classifier

    if isinstance(model, TrainedModel):
        label, classifier = model.name, model.classifier
    elif isinstance(model, nn.Module | Classifier):
        classifier = _detect_backbone(
            model if isinstance(model, Classifier) else Classifier.from_model(model), checkpoint
        )
        label = type(classifier.model).__name__
    else:
        raise InputError(f"A model must be a name, a file or a torch.nn.Module, not {type(model).__name__}.")
    label, classifier = _add_readout(label, classifier, checkpoint, out, requires_classes)
    return [
        NamedClassifier(
            name or label, classifier, name and label if isinstance(model, TrainedModel) else None
        )
    ]


def load_named_models(
    name: str, checkpoint: CheckpointOptions, out: Path, requires_classes: bool = True
) -> Iterator[tuple[str, "Classifier"]]:
    """Each network that `name` matches, with a label that identifies its weights, which load lazily."""
    models = _load_networks(name, checkpoint, out)
    return (_add_readout(*model, checkpoint, out, requires_classes) for model in models)


def _load_networks(name: str, checkpoint: CheckpointOptions, out: Path) -> Iterator[tuple[str, "Classifier"]]:
    if name.startswith("run:"):
        return ((model.name, model.classifier) for model in load_run_models(name.removeprefix("run:"), out))
    if find_library_name(name):
        from texbias.models.pretrained import resolve_pretrained_name

        return _load_published_model(name, resolve_pretrained_name(name), checkpoint)
    if parsed := parse_checkpoint_name(name):
        if checkpoint.arch is None:
            raise InputError(f"Name the architecture of the checkpoint {name} with --arch.")
        return _load_checkpoint_file(name, *parsed, checkpoint)
    if is_function_name(name):
        from texbias.models.pretrained import bind_model_function

        return _call_model_function(name, bind_model_function(name), checkpoint)
    problem = "it has no config.json" if Path(name).expanduser().is_dir() else "no such file"
    raise InputError(
        f"Cannot evaluate {name!r}: {problem}. Give timm:NAME, torchvision:NAME, hf:NAME, open_clip:NAME, "
        "run:SWEEP/KEY, module:function, a model's directory, a checkpoint or an observer's CSV file."
    )


def _load_published_model(
    name: str, resolved_name: str, checkpoint: CheckpointOptions
) -> Iterator[tuple[str, "Classifier"]]:
    from texbias.models.pretrained import load_pretrained

    classifier = load_pretrained(resolved_name)
    # --classes is for the user's own weights, and another model in the command may be its target.
    if checkpoint.classes and resolved_name.startswith(CONFIGURED_PREFIXES) and not classifier.classes:
        from texbias.models.classifier import InferenceModel

        if InferenceModel(classifier).output_count == len(checkpoint.classes):
            classifier = replace(classifier, classes=checkpoint.classes, text_encoder=None)
    yield resolved_name if name.startswith(LIBRARY_PREFIXES) else name, classifier


def _call_model_function(
    name: str, create_model: Callable[[], Any], checkpoint: CheckpointOptions
) -> Iterator[tuple[str, "Classifier"]]:
    from texbias.models.classifier import Classifier

    classifier = model = create_model()
    if not isinstance(model, Classifier):
        classifier = replace(Classifier.from_model(model), classes=checkpoint.classes)
        if classifier.validation_crop is None:  # the module has no configuration of its own
            mean, std = checkpoint.mean or classifier.mean, checkpoint.std or classifier.std
            classifier = replace(classifier, resolution=checkpoint.resolution, mean=mean, std=std)
    yield name, _detect_backbone(classifier, checkpoint)


def _detect_backbone(classifier: "Classifier", checkpoint: CheckpointOptions) -> "Classifier":
    """With data for a readout, mark a module whose outputs are of no standard number and of no head."""
    from texbias.models.classifier import InferenceModel, resolve_output_classes
    from texbias.models.layers import LayerReader

    if classifier.classes is not None or not checkpoint.readout_data:
        return classifier
    network = InferenceModel(classifier)
    if any(resolve_output_classes(None, network.output_count, required=False)):
        return classifier
    has_head = LayerReader.from_resolution(network.model, classifier.resolution).head_layer is not None
    return classifier if has_head else replace(classifier, classes=())


def _add_readout(
    label: str, classifier: "Classifier", checkpoint: CheckpointOptions, out: Path, requires_classes: bool
) -> tuple[str, "Classifier"]:
    """Give a backbone a zero-shot or fitted head if the command needs or requests one, and mark its label."""
    if not classifier.is_backbone or not (requires_classes or checkpoint.readout or checkpoint.prompts):
        return label, classifier
    if classifier.text_encoder and (checkpoint.prompts or not checkpoint.readout):
        from texbias.models.zero_shot import attach_zero_shot_head, read_prompts

        classifier = attach_zero_shot_head(classifier, read_prompts(checkpoint.prompts or "imagenet"), out)
        return f"{label} (zero-shot)", classifier
    if not (requires_classes or checkpoint.readout):
        return label, classifier
    if not checkpoint.readout_data:
        raise InputError(
            f"{label} has no head with known classes, so it has no decisions to score. Give --data to fit a "
            "readout on a dataset's training images, or --measure to measure its layers."
        )

    from texbias.evaluation.fitted_readout import attach_fitted_readout

    kind, data = checkpoint.readout or "linear", Path(checkpoint.readout_data).expanduser()
    layout = checkpoint.readout_layout and Component.parse(checkpoint.readout_layout)
    try:
        classifier = attach_fitted_readout(classifier, kind, data, layout, checkpoint.readout_images)
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
    return f"{label} ({kind} readout)", classifier


def _load_checkpoint_file(
    name: str, path: Path, entry: str, checkpoint: CheckpointOptions
) -> Iterator[tuple[str, "Classifier"]]:
    from texbias.data.loading.augment import IMAGENET_MEAN, IMAGENET_STD
    from texbias.models.build import has_transform_input
    from texbias.models.checkpoint import match_checkpoint
    from texbias.models.classifier import Classifier

    component = Component.parse(checkpoint.arch)
    arch = parse_field("arch", component.name)
    unload_edited_modules(arch)
    loaded = match_checkpoint(
        str(path), entry, Component(arch, **dict(component.arguments)), checkpoint.resolution
    )
    if has_transform_input(arch):
        vars(loaded.model)["transform_input"] = _resolve_transform_input(loaded, checkpoint)
    elif checkpoint.transform_input:
        raise InputError(f"--transform-input is for torchvision's googlenet and inception_v3, not {arch}.")
    default, given = Classifier.from_model(loaded.model), checkpoint.mean and checkpoint.std
    statistics = (tuple(checkpoint.mean or ()), tuple(checkpoint.std or ())) if given else loaded.statistics
    if loaded.statistics and statistics != loaded.statistics:
        mean, std = loaded.statistics
        raise InputError(
            f"{name} has its own normalisation, with mean {mean} and std {std}. Omit --mean and --std."
        )
    if not statistics and arch.startswith(("hf:", "open_clip:")):
        raise InputError(
            f"{path} does not record its normalisation. Give --mean and --std as it was trained."
        )
    if not statistics and (tuple(default.mean), tuple(default.std)) != (IMAGENET_MEAN, IMAGENET_STD):
        raise InputError(
            f"timm normalises {arch} with mean {default.mean} and std {default.std}, and sweeps use "
            f"ImageNet's. Give --mean and --std as {path} was trained."
        )
    mean, std = statistics or (IMAGENET_MEAN, IMAGENET_STD)
    classes = checkpoint.classes if loaded.has_head else ()
    label = name if entry else name + loaded.name.removeprefix(str(path))
    yield label, replace(default, resolution=checkpoint.resolution, mean=mean, std=std, classes=classes)


def _resolve_transform_input(loaded: "LoadedCheckpoint", checkpoint: CheckpointOptions) -> bool:
    """torchvision's published weights need the flag. They are ports, so `num_batches_tracked` is 0."""
    if checkpoint.transform_input is not None:
        return checkpoint.transform_input
    counters = (
        value for name, value in loaded.model.state_dict().items() if name.endswith("num_batches_tracked")
    )
    if checkpoint.mean or any(counters):
        raise InputError(
            f"{loaded.name} does not record the transform_input of its {checkpoint.arch}. Give "
            "--transform-input if it was trained from torchvision's published weights, or "
            "--no-transform-input if from scratch."
        )
    return True
