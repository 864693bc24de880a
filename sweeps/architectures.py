"""Shape bias across architectures: Hermann & Kornblith (2019), section 6, Figure 5 and appendix C.4.1.

python sweeps/architectures.py --data IMAGENET
python analysis/figure5.py

19 runs on all 1,000 classes, each on 192 million images. In the paper, shape bias and shape accuracy rise
with top-1 accuracy over 16 networks, and neither CORnets nor attention raise shape bias. It does not name the
16, so the first 14 here are our choice. So is training the other five with this recipe: the paper's CORnets
use their authors' weights. We also chose part_size; texbias/config/presets.py lists our other choices.

To score published weights and train nothing, name networks that have them, or one with init=FILE:
--set arch=resnet50,densenet121 --set init=pretrained --set steps=0 --set images_per_class=1 --name published

Without --data: a demo of 5 small runs on generated images.
"""

from texbias import Recipe, Sweep
from texbias.config.presets import LARGE_BATCH_PRESET

sweep = Sweep(
    base=Recipe(**LARGE_BATCH_PRESET),
    axes={
        "arch": [
            *("googlenet", "resnet50", "resnet101", "resnet152", "densenet121", "densenet169", "densenet201"),
            *("mobilenetv1_100", "mobilenet_v2", "mobilenetv2_140"),
            *(
                {"arch": arch, "resolution": 299}
                for arch in ("inception_v3", "inception_v4", "inception_resnet_v2")
            ),
            {"arch": "nasnetalarge", "resolution": 331, "part_size": 16},
            *("cornet_z", "cornet_r", "cornet_s", "resnet50_attention"),
            {"arch": "bagnet17", "part_size": 32},
        ]
    },
    demo={
        "arch": [
            *(
                {"arch": arch, "lr": 0.05, "epochs": 1.5}
                for arch in ("small_cnn", "small_bagnet", "timm:test_resnet")
            ),
            {"arch": "small_alexnet", "lr": 0.02, "epochs": 3},
            {"arch": "small_attention", "lr": 0.1, "epochs": 2},
        ],
        **{"resolution": 32, "part_size": 16, "warmup": 0.1, "lr_decay": 0.3, "evaluations": 2},
    },
    figure="analysis/figure5.py",
)

if __name__ == "__main__":
    sweep()
