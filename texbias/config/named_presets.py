"""The published training recipes that the field `preset` selects.

A preset sets neither the architecture nor the data. docs/augmentation.md compares each with its source.
"""

from typing import Any

NAMED_PRESETS: dict[str, dict[str, Any]] = {
    "none": {},
    # torchvision's IMAGENET1K_V2 weights.
    "torchvision_v2": {
        "resolution": 176,
        "batch_size": 1024,
        "epochs": 600,
        "warmup": 5 / 600,
        "lr": 0.5,
        "weight_decay": 2e-5,
        "augment": "trivialaugment",
        "mixup": 0.2,
        "cutmix": 1,
        "erasing": 0.1,
        "label_smoothing": 0.1,
        "repeats": 4,
        # Its script updates every 32 steps with a weight of (1 - 0.99998) × 1024 × 32 / 600.
        "ema": 0.999966,
    },
    # Touvron et al. (2021).
    "deit": {
        "batch_size": 1024,
        "epochs": 300,
        "warmup": 5 / 300,
        "optimiser": "adamw",
        "lr": 1e-3,
        "weight_decay": 0.05,
        "augment": "randaugment",
        "mixup": 0.8,
        "cutmix": 1,
        "erasing": 0.25,
        "erasing_fill": "noise",
        "label_smoothing": 0.1,
        "repeats": 3,
        "drop_path": 0.1,
    },
    # Wightman et al. (2021), "ResNet strikes back".
    "resnet_a3": {
        "resolution": 160,
        "batch_size": 2048,
        "epochs": 100,
        "warmup": 5 / 100,
        "optimiser": "lamb",
        "lr": 8e-3,
        "weight_decay": 0.02,
        "augment": "randaugment",
        "magnitude": 6,
        "mixup": 0.1,
        "cutmix": 1,
        "loss": "bce",
    },
    # Lu et al. (2025), the Developmental Visual Diet: the example of github.com/KietzmannLab/DVD at d0ac64d.
    "dvd": {
        "resolution": 256,
        "crop": "none",
        "batch_size": 512,
        "epochs": 150,
        "warmup": 0,
        "schedule": "constant",
        "optimiser": "adam",
        "lr": 1e-4,
        "grey": 0.5,
        "blur_schedule": "dvd",
        "colour_schedule": "dvd",
        "contrast_schedule": "dvd",
    },
}
