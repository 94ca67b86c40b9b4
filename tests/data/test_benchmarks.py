"""The seven benchmarks, in every layout."""

import hashlib
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torchvision
from PIL import Image

import gcdbench
import trees
from gcdbench import InputError
from gcdbench.core import registry
from gcdbench.data.split import load_split
from support import SHARED_DATA, LeavesAMark, build, needs_shared_data, tiny_config
from trees import class_names, put_images, write

CARS_LAYOUTS = ["devkit", "torchvision", "doubled", "class folders"]


def listing(name, root="."):
    return build("dataset", name, root=root).listing()


def held_out(name, root="."):
    return build("dataset", name, root=root).held_out_listing()


def assert_reference_split(name, root, expected_name=None, **params):
    expected = json.loads((SHARED_DATA / "splits/expected.json").read_text())["datasets"][
        expected_name or name
    ]
    dataset = build("dataset", name, root=root, **params)
    split, position = (
        load_split(dataset),
        {each.name: row for row, each in enumerate(dataset.listing().pictures)},
    )
    labelled = [split.visible.images.pictures[row].name for row in np.flatnonzero(split.visible.labels >= 0)]
    positions = sorted(position[each] for each in labelled)
    assert hashlib.sha256(",".join(map(str, positions)).encode()).hexdigest() == expected["labelled_sha256"]
    assert len(position) - len(labelled) == expected["unlabelled"]
    assert {Path(each).name for each in expected.get("first3_labelled_files", [])} <= {
        Path(each).name for each in labelled
    }
    assert bool(split.departure) == bool(expected_name)


@needs_shared_data
def test_cub50():
    assert_reference_split("cub", SHARED_DATA / "cub50", "cub50", known_classes=25)


@needs_shared_data
def test_cub_trusts_its_lists_and_notices_another_order():
    folder = trees.cub("data/cub")
    put_images(folder, ["images/001.Black_footed_Albatross/extra_rgb.jpg"])
    assert_reference_split("cub", "data/cub")
    for file in folder.glob("images/050.*/*"):  # outside the official split, copies alone cannot be scored
        file.unlink()
        write(file, trees.encoded(trees.noise(1)))
    assert_reference_split("cub", "data/cub", "cub50", known_classes=25, max_classes=50)
    assert len(held_out("cub", "data").pictures) == 5794

    names = sorted(line.split()[1] for line in (folder / "images.txt").read_text().splitlines())
    write(folder / "images.txt", "".join(f"{image} {name}\n" for image, name in enumerate(names, 1)))
    assert "another order, or have other names" in listing("cub", folder).departure


@needs_shared_data
def test_aircraft():
    folder = trees.aircraft("all/planes")
    assert_reference_split("aircraft", "all/planes")
    for root in ("all", folder.parent, folder, folder / "images"):
        assert len(held_out("aircraft", root).pictures) == 3333
    write(folder / "images_variant_trainval.txt", "0034309 Boeing\n")
    with pytest.raises(InputError, match="'Boeing', which is not one of the 100 variants"):
        listing("aircraft", folder)


@pytest.mark.slow
@needs_shared_data
@pytest.mark.parametrize("layout", CARS_LAYOUTS)
def test_cars_has_one_labelled_set_in_every_layout(layout):
    folder = trees.cars("all/cars", layout)
    trees.litter("all/cars")
    assert_reference_split("cars", "all/cars")
    below = folder / ("train" if layout == "class folders" else "cars_train")
    assert listing("cars", "all").classes == listing("cars", below).classes
    if layout == "doubled":
        with pytest.raises(InputError, match=r"no test labels.*cars_test_annos_withlabels.*do not need it"):
            held_out("cars", folder)
    else:
        assert held_out("cars", folder).classes == [n - 1 for n in trees.cars_classes()["test"].values()]


@pytest.mark.slow
@needs_shared_data
def test_cars_annotations_that_do_not_match_the_files_are_refused():
    folder, classes = trees.cars("cars", "devkit"), trees.cars_classes()
    path = folder / "devkit/cars_train_annos.mat"
    shutil.copy(folder / "devkit/cars_test_annos.mat", path)
    with pytest.raises(InputError, match="lacks their `fname` and `class`"):
        listing("cars", folder)
    trees.save_cars_annotations(path, classes["test"])
    with pytest.raises(
        InputError, match=r"does not match.*0 that it lists are missing, and 103 are not listed"
    ):
        listing("cars", folder)
    trees.save_cars_annotations(path, {f"car_ims/0{name}": n for name, n in classes["train"].items()})
    with pytest.raises(InputError, match=r"does not match.*8144 that it lists are missing"):
        listing("cars", folder)
    trees.save_cars_annotations(
        path, dict(zip(classes["train"], sorted(classes["train"].values()), strict=True))
    )
    assert "have other classes" in listing("cars", folder).departure
    path.rename(folder / "cars_annos.mat")
    with pytest.raises(
        InputError, match=r"cars_annos.mat numbers the images in another way.*gcdbench data cars"
    ):
        listing("cars", folder)


@needs_shared_data
def test_cars_cut_to_their_boxes_are_not_the_reference():
    assert "too small to hold the devkit's boxes" in listing("cars", SHARED_DATA / "cars-crops").departure


def test_cars_class_folders_are_checked_against_the_boxes_of_their_table():
    put_images("train", ["Acura RL Sedan 2012/00001.jpg"], size=(40, 30))
    for corner, cropped in [("40,30", False), ("41,30", True), ("40,31", True)]:
        write("anno_train.csv", f"00001.jpg,1,1,{corner},2\n")
        assert ("too small" in listing("cars").departure) == cropped


@pytest.mark.parametrize(
    "name", ["aircraft", "cars", "cifar10", "cifar100", "cub", "herbarium19", "imagenet100"]
)
def test_max_classes_keeps_the_first_classes_of_every_benchmark(name):
    settings = {"root": trees.small_copy(name)}
    whole = build("dataset", name, **settings).listing()
    limit = max(whole.classes)
    kept = build("dataset", name, **settings, max_classes=limit).listing()
    assert [each.name for each in kept.pictures] == [
        each.name for each, index in zip(whole.pictures, whole.classes, strict=True) if index < limit
    ]
    assert kept.departure


def test_max_classes_keeps_each_class_known_or_novel_as_in_the_standard_split(fake_cub):
    dataset = build("dataset", "cub", root=fake_cub, max_classes=4)
    known = [dataset.reference.class_names[index] for index in dataset.reference.known if index < 4]
    assert 0 < len(known) < 4
    assert load_split(dataset).known_names == known


@pytest.mark.parametrize(("limit", "known"), [(2, 1), (20, 16), (80, 64), (90, 80), (500, 80)])
def test_max_classes_leaves_novel_classes_where_the_known_ones_come_first(limit, known):
    dataset = build("dataset", "cifar100", root=trees.small_copy("cifar100"), max_classes=limit)
    assert list(dataset.listing().standard_known_classes) == list(range(known))


@pytest.mark.parametrize("folder", ["Ram C/V Cargo Van Minivan 2012", "Ram_C-V_Cargo_Van_Minivan_2012"])
def test_cars_class_with_a_slash_is_read_as_one_folder_or_two(folder):
    put_images("train", ["Acura RL Sedan 2012/00002.jpg", f"{folder}/00001.jpg"])
    found = listing("cars")
    assert list(map(found.name_of, found.classes)) == [
        "Ram C/V Cargo Van Minivan 2012",
        "Acura RL Sedan 2012",
    ]
    put_images("train", ["Ram C/X/00003.jpg"])
    with pytest.raises(InputError, match=r"not classes of the dataset.*\n  Ram C/X$"):
        listing("cars")


def test_cars_folders_must_be_its_classes_and_agree_with_its_table():
    put_images("train", ["Ram C-V Cargo Van Minivan 2012/00002.jpg", "Acura RL Sedan 2012/00001.jpg"])
    assert listing("cars").classes == [1, class_names("cars").index("Ram C/V Cargo Van Minivan 2012")]
    write("anno_train.csv", "00001.jpg,1,2,3,4,3\n")
    with pytest.raises(InputError, match=r"(?s)gives 1 images another class.*Acura RL Sedan 2012/00001.jpg"):
        listing("cars")
    put_images("train", ["Batmobile/00003.jpg"])
    with pytest.raises(InputError, match=r"(?s)not classes of the dataset.*Batmobile"):
        listing("cars")


def write_cifar(name, form, labels, monkeypatch):
    """Each image's pixels count up from its row, plane after plane."""
    dataset = registry.get("dataset", name)
    *training, test = dataset.batches
    rows = dict(zip(training, np.array_split(np.arange(len(labels)), len(training)), strict=True))
    checksums, labels = {}, np.array(labels, np.uint8)
    for batch, own in (rows | {test: np.arange(3)}).items():
        pixels = own.astype(np.uint8)[:, None] + (np.arange(3072) // 7).astype(np.uint8)
        if form == "binary":
            coarse = [labels[own] // 5] if name == "cifar100" else []
            table = np.column_stack([*coarse, labels[own], pixels])
            write(f"{dataset.own_folders[0]}/{batch}.bin", table.tobytes())
        else:
            content = pickle.dumps({"data": pixels, dataset.label_key: labels[own].tolist()}, protocol=3)
            checksums[batch] = hashlib.md5(content).hexdigest()
            write(f"{dataset.own_folders[1]}/{batch}", content)
    if checksums:
        monkeypatch.setattr(dataset, "batches", checksums)


@pytest.mark.slow
@needs_shared_data
@pytest.mark.parametrize(("name", "form"), [("cifar10", "python"), ("cifar100", "binary")])
def test_cifar(name, form, monkeypatch):
    write_cifar(name, form, [int(line) for line in trees.lines(f"{name}/train_labels.txt.gz")], monkeypatch)
    assert_reference_split(name, ".")


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
@pytest.mark.parametrize("form", ["python", "binary"])
def test_cifars_planes_become_rgb_in_batch_order(name, form, monkeypatch):
    write_cifar(name, form, [9, 8, 7, 6, 5, 4, 3, 2, 1, 0], monkeypatch)
    found = listing(name)
    assert (found.classes, held_out(name).classes) == ([9, 8, 7, 6, 5, 4, 3, 2, 1, 0], [9, 8, 7])
    assert found.pictures[6].open().getpixel((5, 2)) == tuple(
        (6 + (1024 * c + 69) // 7) % 256 for c in range(3)
    )
    assert found.departure == "it has 10 training images, not 50,000"


def test_cifars_checksums_are_torchvisions():
    for name, theirs in (
        ("cifar10", torchvision.datasets.CIFAR10),
        ("cifar100", torchvision.datasets.CIFAR100),
    ):
        ours = registry.get("dataset", name)
        assert ours.batches == dict(theirs.train_list + theirs.test_list)
        assert ours.archives[0].md5 == (theirs.tgz_md5,)


def test_a_cifar_pickle_is_opened_only_after_its_checksum_and_then_only_for_arrays(monkeypatch):
    content = write("cifar-100-python/train", pickle.dumps(LeavesAMark())).read_bytes()
    with pytest.raises(InputError, match=r"not the official file.*was not opened"):
        listing("cifar100")
    monkeypatch.setitem(
        registry.get("dataset", "cifar100").batches, "train", hashlib.md5(content).hexdigest()
    )
    with pytest.raises(InputError, match="may hold only arrays"):
        listing("cifar100")
    assert not Path("unpickled").exists()


def test_a_cut_binary_batch_is_explained():
    write("cifar-100-binary/train.bin", bytes(5000))
    with pytest.raises(InputError, match="not a complete batch"):
        listing("cifar100")


def test_a_repack_says_so_and_its_rows_rank_apart(cli, out, monkeypatch):
    write_cifar("cifar10", "binary", list(range(10)) * 4, monkeypatch)
    for row, picture in enumerate(listing("cifar10").pictures):
        path = write(f"png/train/{class_names('cifar10')[row % 10]}/{(7 * row) % 40}.png", b"")
        Image.fromarray(picture.source).save(path)
    reference = build("dataset", "cifar10", root=".").reference
    with monkeypatch.context() as patch:
        digest = hashlib.sha256(",".join(map(str, list(range(10)) * 4)).encode()).hexdigest()
        small = type(reference)(**vars(reference) | {"images": [40, 40], "classes_sha256": digest})
        patch.setattr(registry.get("dataset", "cifar10"), "reference", small)
        grid = {"dataset.root": ["cifar-10-batches-bin", "png"], "evaluator": ["kmeans", "ss-kmeans"]}
        write("c.yaml", json.dumps(tiny_config(dataset="cifar10", method="frozen", grid=grid)))
        status, printed = cli("run", "c.yaml", "--out", out)
    assert (status, printed.count("cannot give the reference split: its images are in another order")) == (
        0,
        1,
    )
    marks = list(gcdbench.leaderboard(out)["warnings"].str.contains("non-reference"))
    assert marks in ([True, True, False, False], [False, False, True, True])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("training", "validation"), [("small-train", "small-validation"), ("train", "validation")]
)
def test_herbarium_sorts_its_folders_as_strings_and_ignores_strays(training, validation):
    files = [f"{row % 683}/{row // 683}.jpg" for row in range(34_225)]
    put_images(f"h/{training}", [*files, "2019/stray.jpg", "notes/stray.jpg", "7/._1.jpg"])
    put_images(f"h/{validation}", ["10/0.jpg", "2/0.jpg"])
    found, reference = (
        listing("herbarium19", f"h/{training}"),
        sorted(files, key=lambda name: name.split("/")),
    )
    assert [picture.name for picture in found.pictures] == reference
    assert (found.classes[51 * 2], found.name_of(2), found.departure) == (2, "10", "")
    assert list(found.standard_known_classes) == list(np.random.RandomState(0).permutation(683)[:341])
    assert held_out("herbarium19").classes == [2, 112]


def test_a_missing_herbarium_folder_shifts_no_class_and_other_names_are_flagged():
    put_images("a/train", ["0/0.jpg", "10/0.jpg"])
    put_images("b/train", ["000/0.jpg", "010/0.jpg"])
    assert listing("herbarium19", "a").classes == [0, 2]
    assert "not named 0 to 682" in listing("herbarium19", "b").departure
    with pytest.raises(InputError, match="holds several copies"):
        listing("herbarium19")


def write_imagenet(folder, ids):
    put_images(f"{folder}/train", [f"{each}/{each}_{n}.JPEG" for each in ids for n in (18, 10026)])


def test_imagenet_is_selected_by_id_and_sorted_as_strings():
    ids = class_names("imagenet100")
    write_imagenet("in", ["n01440764", *ids])
    put_images("in/val", [f"{each}/v.JPEG" for each in ids])
    found = listing("imagenet100", "in/train")
    assert [picture.name for picture in found.pictures[:2]] == [
        f"{ids[0]}/{ids[0]}_{n}.JPEG" for n in (10026, 18)
    ]
    assert (found.classes[::2], list(found.standard_known_classes)) == (list(range(100)), list(range(50)))
    assert found.departure == "it has 200 training images, not 127,100 to 127,300"
    assert held_out("imagenet100").classes == list(range(100))


@pytest.mark.parametrize("labels", ["kaggle", "devkit"])
def test_imagenets_flat_validation_folder(labels):
    from scipy.io import savemat

    ids, folder = class_names("imagenet100"), "ILSVRC/Data/CLS-LOC" if labels == "kaggle" else "."
    write_imagenet(folder, ids)
    put_images(f"{folder}/val", [f"ILSVRC2012_val_0000000{n}.JPEG" for n in (1, 2, 3)])
    with pytest.raises(InputError, match=r"held_out: .*LOC_val_solution\.csv"):
        held_out("imagenet100")
    truth = [ids[7], "n01440764", ids[2]]
    if labels == "kaggle":
        rows = [f"ILSVRC2012_val_0000000{n},{each} 1 2 3 4\n" for n, each in enumerate(truth, 1)]
        write("LOC_val_solution.csv", "".join(["ImageId,PredictionString\n", *reversed(rows)]))
    else:
        data = write("ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt", "3\n2\n1\n").parent
        synsets = np.array(list(enumerate(reversed(truth), 1)), [("ILSVRC2012_ID", "O"), ("WNID", "O")])
        savemat(data / "meta.mat", {"synsets": synsets})
    assert held_out("imagenet100").classes == [7, 2]


def test_another_imagenet100_is_refused_with_the_missing_ids():
    ids = class_names("imagenet100")
    write_imagenet(".", ["n01440764", *ids[:9]])
    with pytest.raises(InputError, match=r"lacks 91 of the 100.*Other selections") as caught:
        listing("imagenet100")
    assert [each for each in ids if each in str(caught.value)] == ids[9:]


def test_a_root_is_found_a_level_above_or_below_but_never_next_door(fake_cub, tmp_path):
    for root in (".", "birds", "birds/CUB_200_2011", "birds/CUB_200_2011/images"):
        assert build("dataset", "cub", root=root).folder == fake_cub
    (fake_cub / "empty").mkdir()
    with pytest.raises(InputError, match="holds no copy of cub"):
        listing("cub", fake_cub / "empty")


def test_known_classes_may_be_given_by_name(fake_cub):
    by_name = build("dataset", "cub", root=fake_cub, known_classes=["002.Laysan_Albatross"])
    by_index = build("dataset", "cub", root=fake_cub, known_classes=[1])
    assert load_split(by_name).fingerprint == load_split(by_index).fingerprint
    with pytest.raises(InputError, match=r"no class 'Laysan_Albatross'\. Did you mean '002\."):
        load_split(build("dataset", "cub", root=fake_cub, known_classes=["Laysan_Albatross"]))
