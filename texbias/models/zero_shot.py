"""Zero-shot classification with an image encoder and a text encoder (Radford et al. 2021, 3.1)."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

from texbias.data.sources.synsets import SUPERCLASSES
from texbias.errors import InputError
from texbias.io.files import stage_atomic_write
from texbias.io.yaml_file import load_yaml
from texbias.models.classifier import Classifier, HeadedNetwork, TextEncoder
from texbias.models.model_name import import_extra
from texbias.models.precision import use_float32

LOGIT_SCALE = 100
_BATCH_SIZE = 256


@dataclass(frozen=True)
class Prompts:
    names: Sequence[str]
    templates: Sequence[str]  # each with {} for the name
    classes: Sequence[str | None] | None  # of each name, as in `Classifier`

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1, ensure_ascii=False)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()[:16]


class CosineHead(nn.Module):
    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return LOGIT_SCALE * F.linear(F.normalize(features, dim=1), self.weight)


def read_prompts(source: str | Path) -> Prompts:
    """`source` is `imagenet`, `superclasses`, or a JSON or YAML file with the fields of `Prompts`."""
    if source in ("imagenet", "superclasses"):
        open_clip = import_extra("open_clip")
        templates = [
            template if isinstance(template, str) else template("{}")
            for template in open_clip.OPENAI_IMAGENET_TEMPLATES
        ]
        if source == "imagenet":
            return Prompts(list(open_clip.IMAGENET_CLASSNAMES), templates, None)
        superclasses = list(SUPERCLASSES)
        return Prompts(superclasses, templates, superclasses)
    content = load_yaml(path := Path(source).expanduser())
    if not isinstance(content, dict) or content.keys() - {"classes"} != {"names", "templates"}:
        raise InputError(f"{path} must have the keys `names` and `templates`, and may have `classes`.")
    names, templates, classes = (
        content["names"],
        content["templates"],
        content.get("classes", content["names"]),
    )
    for key, values in (("names", names), ("templates", templates)):
        if not (isinstance(values, list) and values and all(isinstance(value, str) for value in values)):
            raise InputError(f"`{key}` in {path} must be a list of strings.")
    if invalid := [template for template in templates if "{}" not in template]:
        raise InputError(f"The template {invalid[0]!r} in {path} must contain {{}} for the name.")
    if classes is not None and not (
        isinstance(classes, list)
        and len(classes) == len(names)
        and all(isinstance(name, str | None) for name in classes)
    ):
        raise InputError(f"`classes` in {path} must list a class, a synset or null for each of the names.")
    return Prompts(names, templates, classes)


def attach_zero_shot_head(classifier: Classifier, prompts: Prompts, output_directory: Path) -> Classifier:
    """Record `prompts` under `output_directory`, where the embeddings of their classes are cached too."""
    encoder = classifier.text_encoder
    assert encoder is not None
    record_path = output_directory / "prompts" / f"{prompts.fingerprint}.json"
    with stage_atomic_write(record_path) as path:
        path.write_text(prompts.to_json(), encoding="utf-8")
    texts = [template.replace("{}", name) for name in prompts.names for template in prompts.templates]
    tokens = encoder.tokenize(texts)
    cache_path = (
        output_directory / "cache" / "zero_shot" / f"{_compute_key(encoder, tokens, prompts)}.safetensors"
    )
    weight = _read_cached_weight(cache_path)
    if weight is None:
        embeddings = _embed_tokens(encoder, tokens).view(len(prompts.names), len(prompts.templates), -1)
        weight = F.normalize(embeddings.mean(1), dim=1)
        with stage_atomic_write(cache_path) as path:
            safetensors.torch.save_file({_compute_checksum(weight): weight}, path)
    details = {
        "readout": "zero-shot",
        "prompt_names": len(prompts.names),
        "prompt_templates": len(prompts.templates),
        "prompts": str(record_path),
    }
    assert isinstance(classifier.model, HeadedNetwork)
    model = HeadedNetwork(classifier.model.backbone, CosineHead(weight))
    return replace(classifier, model=model, classes=prompts.classes, details=details, text_encoder=None)


def _compute_checksum(tensor: torch.Tensor) -> str:
    return hashlib.sha256(tensor.contiguous().numpy().data).hexdigest()


def _read_cached_weight(path: Path) -> torch.Tensor | None:
    with suppress(OSError, ValueError, safetensors.SafetensorError):
        ((checksum, weight),) = safetensors.torch.load(path.read_bytes()).items()
        if checksum == _compute_checksum(weight):
            return weight
    return None


def _compute_key(encoder: TextEncoder, tokens: torch.Tensor, prompts: Prompts) -> str:
    """The module's repr names its layers, such as GELU or QuickGELU, which share weights."""
    tensors = (tokens, *(weight.detach().float() for weight in encoder.module.parameters()))
    parts = [repr(encoder.module), prompts.fingerprint, *map(_compute_checksum, tensors)]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def _embed_tokens(encoder: TextEncoder, tokens: torch.Tensor) -> torch.Tensor:
    """Return a unit vector for each row. Padding, most of a prompt, is removed where it has no effect."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    encoder.module.to(device).eval()
    # One padding token is kept, since some tokenizers pad with their end token.
    is_text = tokens != tokens[:, -1:]
    lengths = (is_text * torch.arange(tokens.shape[1])).amax(1) + 2

    def embed_batch(indices: torch.Tensor, truncate: bool) -> torch.Tensor:
        batch = tokens[indices, : int(lengths[indices].max())] if truncate else tokens[indices]
        return F.normalize(encoder.encode(batch.to(device)).float(), dim=1).cpu()

    order, can_truncate = lengths.argsort(stable=True), False
    with torch.no_grad(), use_float32():
        expected = embed_batch(order[:4], False)
        with suppress(RuntimeError, AssertionError):  # the encoder requires its whole context
            can_truncate = torch.allclose(embed_batch(order[:4], True), expected, atol=1e-5)
        batches = tqdm(order.split(_BATCH_SIZE), "Embedding prompts", unit="batch", leave=False, disable=None)
        return torch.cat([embed_batch(indices, can_truncate) for indices in batches])[order.argsort()]
