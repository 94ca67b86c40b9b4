"""Datasets as people have them: real annotation files around made-up images."""

import gzip
import io
import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from support import SHARED_DATA, build

METADATA = SHARED_DATA / "metadata"


def lines(name):
    return gzip.decompress((METADATA / name).read_bytes()).decode().splitlines()


def noise(seed, size=(12, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8))


def encoded(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def put_images(folder, names, size=None):
    """Links to one file, which is quick."""
    first, *others = (Path(folder, name) for name in names)
    for parent in {path.parent for path in others}:
        parent.mkdir(parents=True, exist_ok=True)
    write(first, encoded(Image.new("L", size) if size else noise(0), "JPEG"))
    for path in others:
        os.link(first, path)


def litter(top):
    """What macOS and Windows leave in every folder."""
    for folder in [Path(top), *(path for path in Path(top).rglob("*") if path.is_dir())]:
        for name in (".DS_Store", "._00001.jpg", "Thumbs.db", "__MACOSX/x.jpg"):
            write(folder / name, b"\0\5\x16\7")


def class_names(name):
    return build("dataset", name, root=".").reference.class_names


def cub(root):
    folder = Path(root, "CUB_200_2011")
    for packed in (METADATA / "cub").glob("*.gz"):
        write(folder / packed.stem, gzip.decompress(packed.read_bytes()))
    put_images(folder / "images", [line.split()[1] for line in lines("cub/images.txt.gz")])
    return folder


def aircraft(root):
    folder = Path(root, "fgvc-aircraft-2013b", "data")
    for part in ("trainval", "test"):
        listed = lines(f"aircraft/images_variant_{part}.txt.gz")
        write(folder / f"images_variant_{part}.txt", "\r\n".join(listed))
        put_images(folder / "images", [f"{line.split()[0]}.jpg" for line in listed])
    return folder


def cars_classes():
    """By part and file name, from 1."""
    from scipy.io import loadmat

    rows = loadmat(METADATA / "cars/devkit/cars_train_annos.mat")["annotations"][0]
    test = (line.split() for line in lines("cars/test_labels.txt.gz"))
    return {
        "train": {row["fname"].item(): row["class"].item() for row in rows},
        "test": {name: int(label) for name, label in test},
    }


def save_cars_annotations(path, classes):
    from scipy.io import savemat

    rows = np.array(
        [[(np.uint8(label), name) for name, label in classes.items()]], [("class", "O"), ("fname", "O")]
    )
    savemat(path, {"annotations": rows})


def cars(root, layout):
    classes, names = cars_classes(), class_names("cars")
    if layout == "class folders":
        for part, labels in classes.items():
            files = [f"{names[label - 1].replace('/', '-')}/{name}" for name, label in labels.items()]
            put_images(Path(root, "car_data/car_data", part), files)
            write(
                Path(root, f"anno_{part}.csv"), "".join(f"{name},1,2,3,4,{n}\n" for name, n in labels.items())
            )
        return Path(root, "car_data/car_data")
    folder = Path(root, "stanford_cars" if layout == "torchvision" else "")
    for part, labels in classes.items():
        put_images(
            folder.joinpath(*[f"cars_{part}"] * (2 if layout == "doubled" else 1)), labels, (1024, 768)
        )
    shutil.copytree(METADATA / "cars/devkit", folder / "devkit", copy_function=shutil.copyfile)
    (folder / "devkit").chmod(0o755)
    if layout != "doubled":
        inner = "devkit" if layout == "devkit" else ""
        save_cars_annotations(folder / inner / "cars_test_annos_withlabels.mat", classes["test"])
    return folder


def small_copy(name):
    """A few different images of each of some classes, in a layout that the dataset reads."""
    if name in ("folder", "table", "herbarium19"):
        classes = ["0", "1", "2"]
    else:
        classes = [each.replace("/", "-") if name == "cars" else each for each in class_names(name)]
    classes = classes if name == "imagenet100" else classes[:3]
    files = {f"{each}/{index}{copy}.jpg": index for index, each in enumerate(classes) for copy in range(2)}
    if name == "aircraft":
        files = {Path(file).name: index for file, index in files.items()}
    folder = Path(
        "copy", {"cub": "images", "aircraft": "images", "folder": "", "table": ""}.get(name, "train")
    )
    for seed, file in enumerate(files):
        write(folder / file, encoded(noise(seed), "JPEG"))
    lists = {
        "cub": {
            "images.txt": [f"{row} {file}" for row, file in enumerate(files, 1)],
            "image_class_labels.txt": [f"{row} {index + 1}" for row, index in enumerate(files.values(), 1)],
            "train_test_split.txt": [f"{row + 1} 1" for row in range(len(files))],
        },
        "aircraft": {
            "images_variant_trainval.txt": [f"{file[:-4]} {classes[index]}" for file, index in files.items()]
        },
        "table": {"table.csv": ["path,label", *(f"{file},{index}" for file, index in files.items())]},
    }
    for file, rows in lists.get(name, {}).items():
        write(f"copy/{file}", "\n".join(rows) + "\n")
    return "copy/table.csv" if name == "table" else "copy"
