"""The published recipes that more than one experiment uses."""

from typing import Any

from texbias.config.fields import PARENT_PREFIX
from texbias.config.recipe import INHERITED_FIELDS

# Hermann & Kornblith C.5, with each architecture's learning rate. PyTorch's ImageNet example, which it
# follows, decays every parameter.
TORCHVISION_PRESET: dict[str, Any] = {
    "labeling": "imagenet",
    "images_per_class": "all",
    "epochs": 90,
    "batch_size": 64,
    "weight_decay": 1e-4,
    "decay_norms": True,
    "schedule": "step",
    "milestones": "1/3:2/3",
    "warmup": 0,
    "evaluations": 90,
    "keep": "best",
}
TORCHVISION_LEARNING_RATES = {"alexnet": 0.0025, "vgg16": 0.0025, "resnet50": 0.025}

# The demo equivalents. Like the full sweeps, the demos share these runs.
TORCHVISION_DEMO_PRESETS = [
    {"arch": arch, "lr": lr, "epochs": epochs, "resolution": 32, "batch_size": 32, "evaluations": 6}
    for arch, lr, epochs in (("small_alexnet", 0.02, 3), ("small_cnn", 0.05, 2))
]

# Hermann & Kornblith C.4.1. Not from the paper: `epochs` (one of its best checkpoints is at epoch 122),
# `part_size`, `decay_norms` and `evaluations`. The paper states that it keeps the best checkpoint only for
# Inception-ResNet v2 (C.5).
LARGE_BATCH_PRESET: dict[str, Any] = {
    "labeling": "imagenet",
    "images_per_class": "all",
    "epochs": 150,
    "batch_size": 4096,
    "part_size": 64,
    "optimiser": "nesterov",
    "lr": 1.6,
    "weight_decay": 8e-5,
    "decay_norms": False,
    "schedule": "exponential",
    "lr_decay": 0.975,
    "warmup": 10 / 150,
    "ema": 0.9999,
    "colour": 1,
    "colour_kind": "inception",
    "evaluations": 75,
    "keep": "best",
}

# "Shape prior is not all you need" (ACCV 2022), supplement E and the defaults of its code. That code keeps
# the best epoch on the test set. Selecting it on `holdout` images instead is not from the paper.
SHAPE_PRIOR_PRESET: dict[str, Any] = {
    "arch": "resnet50",
    "init": "timm:resnet50.tv_in1k",
    "resolution": 32,
    "images_per_class": "all",
    "crop": "none",
    "flip": False,
    "epochs": 200,
    "batch_size": 256,
    "lr": 0.01,
    "momentum": 0.9,
    "weight_decay": 5e-4,
    "decay_norms": True,
    "schedule": "step",
    "milestones": "0.3:0.4:0.5:0.6:0.7:0.8:0.9",
    "warmup": 0,
    "evaluations": 200,
    "keep": "best",
    "holdout": 0.1,
}
SHAPE_PRIOR_DEMO: dict[str, Any] = {
    "init": "none",
    "steps": 150,
    "lr": 0.05,
    "milestones": "0.7",
    "evaluations": 2,
}

# The preset for a parent. It omits inherited fields, so that `--set arch=…` changes both networks.
SHAPE_PRIOR_PARENT = {
    name: value for name, value in SHAPE_PRIOR_PRESET.items() if name not in INHERITED_FIELDS
}
SHAPE_PRIOR_PARENT_DEMO = {PARENT_PREFIX + name: value for name, value in SHAPE_PRIOR_DEMO.items()}
