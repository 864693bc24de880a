"""Linear probes for shape and for texture: Hermann & Kornblith (2019), section 4 and Figure 4.

python sweeps/probes.py --data IMAGENET
python analysis/figure4.py

The 2 runs are the center-crop AlexNet and ResNet-50 of crop.py. After that sweep, their kept weights are
probed and nothing trains. Without it, each trains on 115 million images. The paper decodes shape at 77.9% and
texture at 65.6% from AlexNet's pool3, and 66.2% and 80.9% before ResNet-50's pooling. Later layers lose
shape. We chose the probes' five splits, and their candidate learning rates and weight decays.

Without --data: a demo of 2 small runs from that of crop.py, on generated images.
"""

from texbias import Recipe, Sweep
from texbias.config.presets import TORCHVISION_DEMO_PRESETS, TORCHVISION_LEARNING_RATES, TORCHVISION_PRESET

sweep = Sweep(
    base=Recipe(**TORCHVISION_PRESET, lr=TORCHVISION_LEARNING_RATES["resnet50"], crop="center"),
    axes={
        "arch": [{"arch": arch, "lr": TORCHVISION_LEARNING_RATES[arch]} for arch in ("alexnet", "resnet50")]
    },
    demo={"arch": TORCHVISION_DEMO_PRESETS},
    measures=["probes"],
    figure="analysis/figure4.py",
)

if __name__ == "__main__":
    sweep()
