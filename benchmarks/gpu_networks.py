"""Networks for the GPU benchmark, which runs on machines that have torchvision but not timm."""

from torch import Tensor, nn
from torchvision.models import VisionTransformer


def build_vit_small(output_count: int) -> nn.Module:
    """ViT-S/16 at 224 px."""
    return VisionTransformer(224, 16, 12, 6, 384, 1536, num_classes=output_count)


class _GatedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(8, width)
        self.expand, self.project = nn.Conv2d(width, 2 * width, 3, padding=1), nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        values, gates = self.expand(self.norm(x)).chunk(2, dim=1)
        return x + self.project(values * gates.sigmoid())


def build_user_network(output_count: int) -> nn.Module:
    """A typical user's network, to which none of the fused kernels applies."""
    layers: list[nn.Module] = [nn.Conv2d(3, 64, 4, 4)]
    for width in (64, 128, 256):
        layers += [_GatedBlock(width), _GatedBlock(width), nn.Conv2d(width, 2 * width, 2, 2)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(512, output_count)
    return nn.Sequential(*layers, *head)
