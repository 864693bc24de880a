"""Training objectives: Hermann & Kornblith (2019), section 5, C.2, and Tables 1, B.1 and B.2.

python sweeps/objectives.py --data IMAGENET

That trains 7 backbones, on 680 million images in all, and then 10 readouts, on 5.3 billion. The paper finds
the most shape bias after rotation, and more in AlexNet than in ResNet-50 v2. `--set init=none` gives the
untrained control. The paper downloads its ResNets, so their recipes are ours. See docs/objectives.md.

Without --data: a demo of 5 small readouts, on the four objectives and the control, and generated images.
"""

# ruff: noqa: C408 - keyword arguments look like those of Recipe

from typing import Any

from texbias import Recipe, Sweep

# C.2.1. Omitted fields have their defaults: random crops, momentum 0.9, weight decay 1e-4.
ALEXNET = dict(epochs=90, batch_size=512, lr=0.02, schedule="step", milestones="1/3:2/3", warmup=0)

# Ours. The first three follow the ImageNet configurations in github.com/google/revisiting-self-supervised.
PRETEXT = dict(epochs=35, batch_size=64, lr=0.025, schedule="step", milestones="15/35:25/35", warmup=5 / 35)
RESNET: dict[str, dict[str, Any]] = {
    "supervised": dict(epochs=90, lr=0.1, schedule="step", milestones="30/90:60/90:80/90", warmup=5 / 90),
    "rotation": PRETEXT,
    "exemplar": PRETEXT,
    "bigbigan": dict(epochs=100, batch_size=512, part_size=64, optimiser="adam", lr=2e-4, momentum=0)
    | dict(weight_decay=0, schedule="constant", warmup=0, ema=0.9999),
}

# C.2.2. We read the MLP's drops "at 30 and 90" of 90 epochs as 30 and 60. We chose POOL3's batch_size and lr.
MLP = dict(arch="alexnet", readout="mlp", epochs=90, batch_size=512, lr=0.02, milestones="1/3:2/3")
POOL3 = MLP | dict(readout="linear", epochs=600, milestones="300/600:400/600:500/600")
WEIGHT_DECAYS = {"supervised": 1e-3, "rotation": 1e-4, "exemplar": 1e-5}
LINEAR = dict(arch="timm:resnetv2_50", readout="linear", epochs=520, batch_size=2048, lr=0.8, weight_decay=0)
LINEAR |= dict(milestones="480/520:500/520", part_size=256)  # on a frozen backbone, this only saves memory

DEMO_READOUT = dict(arch="small_cnn", readout="linear", steps=200, batch_size=32, optimiser="adam", lr=0.03)
DEMO_PARENTS: dict[str, dict[str, Any]] = {
    "supervised": dict(steps=250, batch_size=32),
    "rotation": dict(steps=250, batch_size=32, optimiser="adam", lr=0.002),
    "exemplar": dict(steps=250, batch_size=8, optimiser="adam", lr=0.002),
    "bigbigan": dict(steps=400, batch_size=32, optimiser="adam", lr=0.001, momentum=0),
}

sweep = Sweep(
    base=Recipe(labeling="imagenet", images_per_class=None, crop="mild", schedule="step", warmup=0),
    axes={
        "init.objective": [
            readout | {"init": ALEXNET | {"objective": name}, "weight_decay": decay}
            for readout in (MLP, POOL3)
            for name, decay in WEIGHT_DECAYS.items()
        ]
        + [LINEAR | {"init": recipe | {"objective": name}} for name, recipe in RESNET.items()]
    },
    measures=["neighbours"],
    figure="analysis/table1.py",
    demo={
        "init.objective": [
            DEMO_READOUT
            | {"init.objective": name}
            | {f"init.{field}": value for field, value in recipe.items()}
            for name, recipe in DEMO_PARENTS.items()
        ],
        "init": ["parent", "none"],
    },
)

if __name__ == "__main__":
    sweep()
