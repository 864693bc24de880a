"""The settings of decoder training, and the validation that `stylize` and `train-decoder` share."""

from dataclasses import dataclass

from texbias.errors import InputError, suggest_names

ADAIN_LAYERS = ("relu2_1", "relu3_1", "relu4_1")
DEFAULT_ENCODER = "timm:vgg16.tv_in1k"


@dataclass(frozen=True)
class DecoderTrainingConfig:
    layer: str = "relu4_1"
    width: float = 1.0  # the decoder's channels, as a fraction of the encoder's
    size: int = 512  # the maximum of an image's shorter side, before the crop
    crop: int = 256
    batch_size: int = 8
    steps: int = 160_000
    lr: float = 1e-4
    style_weight: float = 10.0
    pixel_weight: float = 0.0
    reconstruction_steps: int = 2000  # before `steps`
    seed: int = 0

    def __post_init__(self) -> None:
        if self.layer not in ADAIN_LAYERS:
            raise InputError(f"--layer cannot be {self.layer!r}.{suggest_names(self.layer, ADAIN_LAYERS)}")
        validate_ranges(
            width=(self.width, 0.01, 4),
            size=(self.size, 16, 2048),
            crop=(self.crop, 16, self.size),
            batch_size=(self.batch_size, 1, 4096),
            steps=(self.steps, 1, 10**8),
            lr=(self.lr, 1e-9, 1),
            style_weight=(self.style_weight, 0, 10**6),
            pixel_weight=(self.pixel_weight, 0, 10**6),
            reconstruction_steps=(self.reconstruction_steps, 0, 10**8),
            seed=(self.seed, 0, 2**32 - 1),
        )
        if self.crop % 8:
            raise InputError(f"--crop must be a multiple of 8, not {self.crop}.")


def validate_ranges(**options: tuple[float | None, float, float]) -> None:
    """Each option is (value, minimum, maximum). A value of None selects a default, and is not checked."""
    for name, (value, minimum, maximum) in options.items():
        if value is not None and not minimum <= value <= maximum:
            option = f"--{name.replace('_', '-')}"
            raise InputError(f"{option} must be from {minimum:,} to {maximum:,}, not {value}.")
