"""The declaration of each recipe field: its type, default, validation, help text and effect on the key."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from texbias.config import values
from texbias.config.named_presets import NAMED_PRESETS
from texbias.config.objectives import BUILTIN_OBJECTIVES, may_use_labels
from texbias.config.schedules import make_schedule_parser

SOFT_TARGET_FIELDS = ("label_smoothing", "mixup", "cutmix")
SCHEDULE_FIELDS = ("blur_schedule", "colour_schedule", "contrast_schedule")
DEFAULT_MAGNITUDES = {"randaugment": 9, "augmix": 3}
CROP_MODES = ("random", "center", "mild", "none")
LABELING_SCHEMES = ("shape", "texture", "granular", "multilabel")
LABELINGS = ("superclass", "fine", "imagenet", *LABELING_SCHEMES)
ADAPTIVE_OPTIMISERS = ("adam", "adamw", "lamb", "muon")  # they have a second moment


@dataclasses.dataclass(frozen=True)
class FieldSpec:
    """A key omits the fields that are at their defaults. So a default must never change."""

    default: Any
    parse: Callable[[str], Any]
    help: str
    # Whether the field is in a recipe's key. It takes the recipe.
    is_in_key: Callable[[Any], bool] | None = None
    is_basic: bool = False  # displayed and logged even at its default
    is_inherited: bool = False  # a parent has its child's value, unless it sets its own
    is_component: bool = False  # it takes module:name, and arguments as FIELD.NAME
    is_always_named: bool = False  # in a run's name even if its axis has one value
    affects_speed: bool = False  # only runs that agree in it predict each other's duration
    range_scale: Literal["log", "linear"] | None = None  # None if it cannot be searched
    unset_keyword: str | None = None  # the text for None
    excludes: str | None = None  # the field that setting this one replaces
    aliases: tuple[str, ...] = ()  # other spellings, for input only


def _declare(default: Any, parse: Callable[[str], Any], help: str, **options: Any) -> Any:
    return dataclasses.field(default=default, metadata={"spec": FieldSpec(default, parse, help, **options)})


_basic = partial(_declare, is_basic=True)
_number, _choice, _component = (
    values.make_number_parser,
    values.make_choice_parser,
    values.make_component_parser,
)
_integer = partial(_number, is_integer=True)


@dataclasses.dataclass(frozen=True, init=False)
class RecipeFields:
    """The defaults are those of Hermann & Kornblith 7.2."""

    data: str | None = _basic(
        None, values.parse_name, "The name of a dataset.", is_in_key=lambda _: False, is_inherited=True
    )
    arch: str = _basic(
        "resnet50",
        lambda text: values.parse_name(text).removeprefix("torchvision:"),
        "The architecture: a built-in, torchvision or timm name, or your own.",
        is_inherited=True,
        is_component=True,
        affects_speed=True,
    )
    labeling: str = _basic(
        "superclass",
        _choice(*LABELINGS),
        "The labeling scheme.",
        is_in_key=lambda recipe: may_use_labels(recipe.objective),
        is_inherited=True,
    )
    images_per_class: int | None = _basic(
        1000, _integer(1, 10**9), "The limit on images of a class.", is_inherited=True, unset_keyword="all"
    )
    resolution: int = _basic(
        224, _integer(8, 1024), "The side of a crop, in pixels.", is_inherited=True, affects_speed=True
    )
    crop: str = _basic("random", _choice(*CROP_MODES), "The crop policy.")
    flip: bool = _basic(True, values.parse_boolean, "Whether to mirror half of the training images.")
    batch_size: int = _basic(256, _integer(1, 65_535), "The images in a step.", affects_speed=True)
    steps: int = _basic(40_000, _integer(0, 10**8), "The number of updates.", excludes="epochs")
    lr: float = _basic(
        0.1, _number(1e-12, 1e30), "The peak learning rate.", is_always_named=True, range_scale="log"
    )
    weight_decay: float | None = _basic(
        None,
        _number(0, 1e6),
        "The weight decay: 1e-4, unless lr_wd is set.",
        is_always_named=True,
        range_scale="log",
        excludes="lr_wd",
    )
    lr_wd: float | None = _basic(
        None,
        _number(0, 1e6),
        "The product of lr and weight_decay.",
        is_in_key=lambda _: False,
        is_always_named=True,
        range_scale="log",
        excludes="weight_decay",
    )
    momentum: float = _basic(
        0.9, _number(0, 0.9999), "The momentum, or Adam's first beta.", range_scale="linear"
    )
    warmup: float = _basic(
        0.05, _number(0, 0.99), "The fraction of the steps in warm-up.", range_scale="linear"
    )
    seed: int = _basic(0, _integer(0, 2**32 - 1), "The random seed.", is_inherited=True, is_always_named=True)

    objective: str = _declare(
        "supervised",
        _component(*BUILTIN_OBJECTIVES),
        "The training objective: a built-in one, or your own.",
        is_component=True,
        affects_speed=True,
    )
    init: str = _declare("none", values.parse_init, "The initial weights, or a parent recipe to train first.")
    readout: str = _declare(
        "none",
        _choice("none", "linear", "mlp"),
        "The head to train on a frozen backbone.",
        affects_speed=True,
    )
    drop_path: float | None = _declare(
        None, _number(0, 0.99), "The stochastic depth rate of the last block.", unset_keyword="auto"
    )

    split: int = _declare(
        0, _integer(0, 4), "The split of a dataset that has no fixed one.", is_inherited=True
    )
    train_fraction: float = _declare(
        1.0, _number(1e-6, 1), "The fraction of the training images to use.", is_inherited=True
    )
    holdout: float = _declare(
        0.0,
        _number(0, 0.5),
        "The fraction of the training images that selects the best checkpoint.",
        is_inherited=True,
    )
    stylized_fraction: float | None = _declare(
        None,
        _number(0, 1),
        "The fraction of each batch that is replaced with stylized copies.",
        is_inherited=True,
        unset_keyword="none",
    )

    normalise: str = _declare(
        "auto",
        _choice("auto", "imagenet", "half", "data"),
        "The statistics by which inputs are normalised.",
        is_inherited=True,
        aliases=("normalize",),
    )
    min_area: float = _declare(
        0.08,
        _number(0.001, 1),
        "The smallest fraction of the area that crop=random takes.",
        is_in_key=lambda recipe: recipe.crop == "random",
    )
    colour: float = _declare(0.0, _number(0, 1), "The probability of colour distortion.", aliases=("color",))
    colour_kind: str = _declare(
        "simclr",
        _choice("simclr", "inception"),
        "The kind of colour distortion.",
        is_in_key=lambda recipe: recipe.colour > 0,
        aliases=("color_kind",),
    )
    blur: float = _declare(0.0, _number(0, 1), "The probability of Gaussian blur.")
    noise: float = _declare(0.0, _number(0, 1), "The probability of Gaussian noise.")
    noise_sigma: float = _declare(
        0.1,
        _number(0, 1),
        "The largest standard deviation of the noise.",
        is_in_key=lambda recipe: recipe.noise > 0,
    )
    grey: float = _declare(0.0, _number(0, 1), "The probability of greyscale.", aliases=("gray",))
    sobel: float = _declare(0.0, _number(0, 1), "The probability of the Sobel filter.")
    sobel_scale: float = _declare(
        1.0, _number(0.001, 1000), "The gain of the Sobel filter.", is_in_key=lambda recipe: recipe.sobel > 0
    )
    rotate: float = _declare(0.0, _number(0, 1), "The probability of a rotation by 90, 180 or 270 degrees.")
    cutout: float = _declare(0.0, _number(0, 1), "The probability of cutout.")
    cutout_size: float = _declare(
        0.5,
        _number(0.001, 1),
        "The side of the cutout square, as a fraction of the resolution.",
        is_in_key=lambda recipe: recipe.cutout > 0,
    )
    erasing: float = _declare(0.0, _number(0, 1), "The probability of random erasing.")
    erasing_fill: str = _declare(
        "zero",
        _choice("zero", "noise"),
        "The normalised values that random erasing writes.",
        is_in_key=lambda recipe: recipe.erasing > 0,
    )
    augment: str = _declare(
        "none",
        _choice("none", "randaugment", "trivialaugment", "augmix"),
        "The augmentation policy.",
        affects_speed=True,
    )
    magnitude: float | None = _declare(
        None,
        _number(0, 10),
        "The magnitude of randaugment, or the severity of augmix.",
        is_in_key=lambda recipe: recipe.magnitude != DEFAULT_MAGNITUDES.get(recipe.augment, recipe.magnitude),
        unset_keyword="auto",
    )
    repeats: int = _declare(1, _integer(1, 64), "The augmented copies of each sampled image.")
    mixup: float = _declare(0.0, _number(0, 100), "The alpha of mixup's beta distribution, or 0 for none.")
    cutmix: float = _declare(0.0, _number(0, 100), "The alpha of CutMix's beta distribution, or 0 for none.")
    label_smoothing: float = _declare(
        0.0, _number(0, 0.99), "The weight of the uniform distribution in the targets."
    )
    loss: str = _declare(
        "ce",
        _choice("ce", "bce"),
        "The classification loss: softmax or binary cross-entropy.",
        is_in_key=lambda recipe: recipe.labeling != "multilabel",
    )

    blur_schedule: str = _declare("none", make_schedule_parser(0, 50), "The blur's sigma over training.")
    colour_schedule: str = _declare(
        "none", make_schedule_parser(1, 2), "The saturation over training.", aliases=("color_schedule",)
    )
    contrast_schedule: str = _declare("none", make_schedule_parser(1, 2), "The contrast over training.")
    dvd_months: float = _declare(
        300.0,
        _number(0.001, 1200),
        "The age that a dvd schedule reaches at the end of training.",
        is_in_key=lambda recipe: any(getattr(recipe, name) == "dvd" for name in SCHEDULE_FIELDS),
    )
    dvd_beta: float = _declare(
        1e-4,
        _number(0, 1),
        "The initial power threshold of contrast_schedule=dvd.",
        is_in_key=lambda recipe: recipe.contrast_schedule == "dvd",
    )
    dvd_lambda: float = _declare(
        150.0,
        _number(0.001, 1e6),
        "The interval at which contrast_schedule=dvd divides its threshold.",
        is_in_key=lambda recipe: recipe.contrast_schedule == "dvd",
    )
    # The values that it supplies are in the key.
    preset: str = _declare(
        "none",
        _choice(*NAMED_PRESETS),
        "A published recipe, which supplies the fields that are not given.",
        is_in_key=lambda _: False,
    )

    part_size: int | None = _declare(
        None,
        _integer(1, 65_535),
        "The micro-batch size: the images in one forward pass.",
        is_in_key=lambda recipe: recipe.effective_part_size < recipe.batch_size,
        unset_keyword="all",
        aliases=("micro_batch_size",),
    )
    # It is in the key through the part size. These objectives can also read state that a part changes.
    gpus: int = _declare(
        1,
        _integer(1, 4096),
        "The GPUs that share each batch.",
        is_in_key=lambda recipe: (
            recipe.objective == "adversarial" or recipe.objective not in BUILTIN_OBJECTIVES
        ),
        affects_speed=True,
    )
    epochs: float | None = _declare(
        None,
        _number(0.001, 100_000),
        "The length of training, in place of steps.",
        is_in_key=lambda _: False,
        unset_keyword="none",
        excludes="steps",
    )
    optimiser: str = _declare(
        "sgd",
        _component("sgd", "nesterov", *ADAPTIVE_OPTIMISERS, "lars"),
        "The optimiser: a built-in one, or your own.",
        is_component=True,
        aliases=("optimizer",),
    )
    beta2: float = _declare(
        0.999,
        _number(0, 0.999999),
        "The decay of the second moment, in adam, adamw, lamb and muon.",
        is_in_key=lambda recipe: recipe.optimiser in ADAPTIVE_OPTIMISERS,
        range_scale="linear",
    )
    grad_clip: float = _declare(
        0.0, _number(0, 1e30), "The limit on the gradient's L2 norm, or 0 for none.", range_scale="log"
    )
    layer_decay: float = _declare(
        1.0,
        _number(0, 1),
        "The ratio of a layer's learning rate to that of the next layer.",
        range_scale="linear",
    )
    decay_norms: bool = _declare(
        False, values.parse_boolean, "Whether normalisation layers get weight decay."
    )
    schedule: str = _declare(
        "cosine", _choice("cosine", "step", "exponential", "constant"), "The learning rate's schedule."
    )
    milestones: str = _declare(
        "1/3:2/3",
        values.parse_milestones,
        "The fractions of the steps at which schedule=step divides the learning rate by 10.",
        is_in_key=lambda recipe: recipe.schedule == "step",
    )
    lr_decay: float = _declare(
        0.975,
        _number(0.001, 1),
        "The factor for each epoch of schedule=exponential.",
        is_in_key=lambda recipe: recipe.schedule == "exponential",
    )
    ema: float = _declare(0.0, _number(0, 0.9999999), "The decay of the weights' moving average.")
    evaluations: int | None = _declare(
        None, _integer(1, 1000), "The number of evaluations.", unset_keyword="auto"
    )
    keep: str = _declare("last", _choice("last", "best"), "The checkpoint that is the run's result.")

    intervention: str = _declare(
        "none", values.parse_name, "The recipe's name in a comparison.", is_in_key=lambda _: False
    )

    augmentation: str = _declare(
        "none", _component("none"), "Your own batch augmentation.", is_component=True, affects_speed=True
    )
    # The data fingerprint hashes the images and labels that a layout lists.
    layout: str = _declare(
        "auto",
        _component("auto"),
        "Your own function that lists a dataset's images.",
        is_in_key=lambda _: False,
        is_inherited=True,
        is_component=True,
    )
