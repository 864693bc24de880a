"""Fine-tuning each labeling scheme's network: "Shape prior is not all you need" (ACCV 2022), supplement D.

python sweeps/transfer.py --data set1=DIR --data set2=DIR --data set3=DIR --data cifar100=DIR --data svhn=DIR

`texbias stylize` makes all five datasets, and one set with one target is enough. The 36 parents are runs of
labeling.py, and are not trained twice under one --out. The 216 runs of ResNet-50 each see 18 million
(CIFAR-100) or 26 million (SVHN) images of 32 px. The paper finds that the shape scheme transfers best to the
shape task, the texture scheme mostly to the texture task, and the granular scheme to neither. Fine-tuning
with the pretraining recipe, the multilabel parents and the three seeds are ours. See docs/labeling.md.

Without --data: a demo of 24 small runs and 4 parents on generated images.
"""

from texbias import Recipe, Sweep
from texbias.config.presets import (
    SHAPE_PRIOR_DEMO,
    SHAPE_PRIOR_PARENT,
    SHAPE_PRIOR_PARENT_DEMO,
    SHAPE_PRIOR_PRESET,
)

source_datasets, target_datasets = ["set1", "set2", "set3"], ["cifar100", "svhn"]

sweep = Sweep(
    base=Recipe(**SHAPE_PRIOR_PRESET).replace(init=SHAPE_PRIOR_PARENT),
    axes={
        "init.data": source_datasets,
        "init.labeling": ["shape", "texture", "granular", "multilabel"],
        "data": target_datasets,
        "labeling": ["shape", "texture", "granular"],
        "seed": [0, 1, 2],
    },
    optional=source_datasets + target_datasets,
    figure="analysis/sp_transfer.py",
    demo={
        **SHAPE_PRIOR_DEMO,
        **SHAPE_PRIOR_PARENT_DEMO,
        "init": "parent",
        "init.data": "demo-set1",
        "data": ["demo-target1", "demo-target2"],
        "steps": 80,
        "seed": 0,
    },
)

if __name__ == "__main__":
    sweep()
