"""`texbias stylize` against a plain AdaIN loop, which encodes one image and its style at a time."""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.rows import BenchmarkRow, make_row
from texbias.stylize.dataset import stylize
from texbias.stylize.networks import apply_adain, compute_channel_statistics
from texbias.stylize.styles import clamp_shorter_side
from texbias.stylize.transfer import Stylizer


@torch.inference_mode()
def _run_peer(stylizer: Stylizer, pairs: list[tuple[Path, Path]], output: Path, uses_cache: bool) -> None:
    encoder, decoder = stylizer.weights.encoder, stylizer.weights.decoder
    device, statistics = next(encoder.parameters()).device, dict[Path, torch.Tensor]()

    def encode(image: np.ndarray) -> torch.Tensor:
        return encoder(torch.tensor(image, device=device).permute(2, 0, 1)[None] / 255)

    for index, (content, style) in enumerate(pairs):
        if not (uses_cache and style in statistics):
            painting = np.asarray(Image.open(style).convert("RGB"))
            statistics[style] = compute_channel_statistics(
                encode(clamp_shorter_side(painting, stylizer.weights.training_image_size))
            )
        image = Image.open(content).convert("RGB")
        features = encode(np.asarray(image.resize(stylizer.get_working_shape(image.size))))
        stylized = decoder(apply_adain(features, compute_channel_statistics(features), statistics[style]))[0]
        pixels = (255 * stylized.clamp(0, 1)).round().byte().permute(1, 2, 0).cpu().numpy()
        Image.fromarray(pixels).resize(image.size).save(output / f"{index}.png")
        shutil.copyfile(content, output / f"{index}-natural{content.suffix}")


def run_benchmark(styles: str, decoder: str, images: list[int]) -> list[BenchmarkRow]:
    rows, random, stylizer = [], np.random.default_rng(0), Stylizer(decoder)
    for count in images:
        with tempfile.TemporaryDirectory() as directory:
            source, output = Path(directory, "source"), Path(directory, "output")
            for index in range(count):
                file = source / ("train" if index > 1 else "val") / "ab"[index % 2] / f"{index}.png"
                file.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(file)
            start_time = time.process_time()
            record = stylize(source, styles, output, stylizer)
            seconds = time.process_time() - start_time
            stylized_rows = [row for row in record if row.style_image]
            pairs = [(source / f"{row.content}.png", Path(styles, row.style_image)) for row in stylized_rows]
            for uses_cache, peer in ((False, "a plain loop"), (True, "a loop that keeps the statistics")):
                start_time = time.process_time()
                _run_peer(stylizer, pairs, Path(directory), uses_cache)
                peer_seconds = time.process_time() - start_time
                rows.append(make_row(f"{count:,} images of 32 px, {peer}", "CPU s", seconds, peer_seconds))
    return rows
