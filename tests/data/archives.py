"""Converts a directory with train/<class>/ and val/<class>/ to each archive layout, with its own library."""

import io
import json
import shutil
import tarfile

import numpy as np
from PIL import Image

from texbias.data.loading.beton import write_beton_file

SPLIT_NAMES = {"train": "train", "val": "validation"}


def list_classes(directory):
    return sorted(path.name for path in (directory / "train").iterdir())


def list_samples(directory, split, classes=None):
    """Return (file, integer label) pairs, shuffled as in published shards."""
    labels = {name: index for index, name in enumerate(classes or list_classes(directory))}
    files = sorted((directory / split).glob("*/*"))
    return [
        (files[i], labels[files[i].parent.name]) for i in np.random.default_rng(0).permutation(len(files))
    ]


def write_tar(path, members, mode="w"):
    """`path` may be a file object. `members` are (name, bytes) pairs."""
    location = {"fileobj": path} if isinstance(path, io.BytesIO) else {"name": path}
    with tarfile.open(mode=mode, **location) as archive:
        for name, content in members:
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_devkit(directory, output):
    from scipy.io import savemat

    # The devkit's ids are not in the order of the synsets.
    synsets = list_classes(directory)[::-1]
    rows = np.array(list(enumerate(synsets, 1)), [("ILSVRC2012_ID", object), ("WNID", object)])
    savemat(table := io.BytesIO(), {"synsets": rows[:, None]})
    id_by_number = {int(file.stem[-8:]): label + 1 for file, label in list_samples(directory, "val", synsets)}
    lines = "".join(f"{id_by_number.get(number, 1)}\n" for number in range(1, max(id_by_number) + 1))
    members = {"meta.mat": table.getvalue(), "ILSVRC2012_validation_ground_truth.txt": lines.encode()}
    members = [(f"ILSVRC2012_devkit_t12/data/{name}", content) for name, content in members.items()]
    write_tar(output / "ILSVRC2012_devkit_t12.tar.gz", members, "w:gz")


def write_imagenet_tars(directory, output):
    def read_files(pattern):
        return ((file.name, file.read_bytes()) for file in directory.glob(pattern))

    output.mkdir()
    class_archives = (
        (f"{name}.tar", write_tar(io.BytesIO(), read_files(f"train/{name}/*")).getvalue())
        for name in list_classes(directory)
    )
    write_tar(output / "ILSVRC2012_img_train.tar", class_archives)
    write_tar(output / "ILSVRC2012_img_val.tar", read_files("val/*/*"))
    write_devkit(directory, output)
    return output


def write_flat_validation(directory, output, classes=None):
    shutil.copytree(directory / "train", output / "train")
    (output / "val").mkdir()
    samples = list_samples(directory, "val", classes)
    for file, _ in samples:
        shutil.copy(file, output / "val")
    (output / "val.txt").write_text("".join(f"{file.name} {label}\n" for file, label in samples))
    return output


def write_webdataset(directory, output, classes=None, shard_length=7):
    from webdataset import ShardWriter

    output.mkdir()
    for split, name in SPLIT_NAMES.items():
        with ShardWriter(f"{output}/photos-{name}-%04d.tar", shard_length, verbose=0) as writer:
            for file, label in list_samples(directory, split, classes):
                writer.write({"__key__": file.stem, "jpg": file.read_bytes(), "cls": label, "json": {"a": 1}})
    return output


def write_parquet(directory, output, classes=None, class_list=None, shard_count=2, group_length=3):
    import pyarrow as pa
    import pyarrow.parquet as pq

    (output / "data").mkdir(parents=True)
    label_feature = {"_type": "ClassLabel", "names": class_list or classes or list_classes(directory)}
    metadata = {"info": {"features": {"image": {"_type": "Image"}, "label": label_feature}}}
    for split, name in SPLIT_NAMES.items():
        samples = list_samples(directory, split, classes)
        for index in range(shard_count):
            rows = [
                {"image": {"bytes": file.read_bytes(), "path": _get_hub_name(file)}, "label": label}
                for file, label in samples[index::shard_count]
            ]
            table = pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps(metadata)})
            path = output / "data" / f"{name}-{index:05}-of-{shard_count:05}.parquet"
            pq.write_table(table, path, row_group_size=group_length)
    return output


def _get_hub_name(file):
    """Hugging Face's copy of ImageNet appends the synset."""
    return f"{file.stem}_{file.parent.name}.JPEG" if file.parent.name.startswith("n0") else file.name


def write_betons(directory, output, mode="raw", suffix=".beton"):
    from ffcv.fields import IntField, RGBImageField

    output.mkdir()
    for split in SPLIT_NAMES:
        samples = [(Image.open(file).convert("RGB"), label) for file, label in list_samples(directory, split)]
        fields = {"image": RGBImageField(mode), "label": IntField()}
        write_beton_file(output / f"{split}{suffix}", fields, samples, page_size=1 << 21, num_workers=1)
    (output / "classes.txt").write_text("\n".join(list_classes(directory)))
    return output
