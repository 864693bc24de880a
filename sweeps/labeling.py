"""Four labeling schemes on natural and stylized images: "Shape prior is not all you need" (ACCV 2022).

python sweeps/labeling.py --data set1=DIR --data set2=DIR --data set3=DIR --data baseline=DIR
--stimuli DIR --ood SVHN

`texbias stylize` makes each set from CIFAR-10. The optional baseline (supplement E) trains on stylized Tiny
ImageNet and gets a linear readout on each set. That is 45 runs of ResNet-50 and 3 parents, each on about 18
million images of 32 px. The paper finds the granular scheme best on all three tasks. The three seeds, the
held-out 10% that selects the epoch, and the baseline's readout are ours. See docs/labeling.md.

Without --data: a demo of 20 small runs and 2 parents on generated images.
"""

from texbias import Recipe, Sweep
from texbias.config.presets import (
    SHAPE_PRIOR_DEMO,
    SHAPE_PRIOR_PARENT,
    SHAPE_PRIOR_PARENT_DEMO,
    SHAPE_PRIOR_PRESET,
)

baseline = {
    "labeling": "shape",
    "readout": "linear",
    "init": SHAPE_PRIOR_PARENT | {"data": "baseline", "labeling": "imagenet"},
}

sweep = Sweep(
    base=Recipe(**SHAPE_PRIOR_PRESET),
    axes={"labeling": ["shape", "texture", "granular", "multilabel", baseline], "seed": [0, 1, 2]},
    optional=["baseline"],
    measures=["dimensionality"],
    ood=True,
    figure="analysis/sp_labeling.py",
    demo={
        **SHAPE_PRIOR_DEMO,
        **SHAPE_PRIOR_PARENT_DEMO,
        "data": ["demo-set1", "demo-set2"],
        "init.data": "demo-baseline",
        "init.labeling": "shape",
        "seed": [0, 1],
    },
)

if __name__ == "__main__":
    sweep()
