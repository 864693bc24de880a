"""The published ways to raise shape bias, each against one baseline under one protocol.

python sweeps/interventions.py --data IMAGENET --data stylized=DIR --set objective.decoder=FILE

60 runs of ResNet-50 and 6 self-supervised parents, each on 115 million images. The stylized dataset is from
`texbias stylize --labeling imagenet`, and the decoder from `texbias train-decoder`. Without them, the three
interventions that need them are left out. `--set intervention=colour,simclr` selects a subset. We chose the
protocol, so the runs do not reproduce any paper's recipe. See docs/experiments.md.

Without --data: a demo of 34 small runs and 4 parents on generated images.
"""

from typing import Any

from texbias import Recipe
from texbias.cli.comparison import Comparison

PROTOCOL = Recipe(arch="resnet50", labeling="imagenet", images_per_class=None, epochs=90, lr=0.1)

# Each paper's optimiser, with its learning rate at a batch size of 256.
SIMCLR = {"objective": "simclr", "optimiser": "lars", "lr": 1.2, "warmup": 0.1}
DINO = {"objective": "dino", "optimiser": "adamw", "lr": 5e-4, "weight_decay": 0.04, "warmup": 0.1}

INTERVENTIONS: dict[str, dict[str, Any]] = {
    **{name: {name: 0.5} for name in ("colour", "blur", "noise", "sobel", "cutout", "rotate")},
    "center_crop": {"crop": "center"},
    "large_crops": {"min_area": 0.64},
    "augmix": {"augment": "augmix"},
    "randaugment": {"augment": "randaugment"},
    "mixup_cutmix": {"mixup": 0.2, "cutmix": 1},
    "visual_diet": {"blur_schedule": "dvd", "colour_schedule": "dvd", "contrast_schedule": "dvd"},
    "stylized_half": {"stylized_fraction": 0.5},
    "stylized_only": {"stylized_fraction": 1},
    "debiased": {"objective": "debiased"},
    "adversarial_l2": {"objective": "adversarial", "objective.norm": "l2"},
    "adversarial_linf": {"objective": "adversarial", "objective.norm": "linf"},
    "simclr": {"readout": "linear", "init": SIMCLR},
    "dino": {"readout": "linear", "init": DINO | {"grad_clip": 3}},
}

DEMO = {
    **{"steps": 200, "evaluations": 1, "seed": [0, 1]},
    **{"init.steps": 200, "init.optimiser": "adamw", "init.lr": 0.002, "init.objective.width": 128},
    **{"init.objective.prototypes": 256, "init.objective.local_crops": 2, "init.objective.batch_norm": True},
    **{"init.objective.teacher_momentum": 0.99, "init.objective.teacher_temperature": 0.02},
}

sweep = Comparison(PROTOCOL, INTERVENTIONS, demo=DEMO)

if __name__ == "__main__":
    sweep()
