"""`discover` and `predict`, on a tiny backbone and images of one colour a class."""

import csv
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import gcdbench
from gcdbench import InputError
from gcdbench.config.grid import GridSpec
from gcdbench.core import registry
from gcdbench.discovery.defaults import Machine, config_for, looks_balanced
from gcdbench.discovery.findings import category_names
from support import METHODS, Tiny, build, stored, tiny_config
from trees import encoded, write

KNOWN = ["007", "=1+1", "owl", "<b>é"]
COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0), (0, 0, 0), (255, 255, 255)]
TINY = [
    "backbone=tiny",
    "backbone.image_size=16",
    "method.hidden_width=32",
    "method.output_width=64",
    "training.lr=1e-4",
]
FLAGS = [word for setting in [*TINY, "training.epochs=5"] for word in ("--set", setting)]


@pytest.fixture
def truth():
    """Each image's class, by its path in `photos`."""
    random, found = np.random.default_rng(0), {}
    for row in range(48):
        index = row % 6
        path = f"{KNOWN[index] if index < 4 and row < 24 else 'Unlabeled'}/{row} é.png"
        pixels = np.clip(COLOURS[index] + random.normal(0, 10, (20, 20, 3)), 0, 255).astype(np.uint8)
        write(f"photos/{path}", encoded(Image.fromarray(pixels)))
        found[path] = index
    return found


def read(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return {row.pop("path").lstrip("'"): row for row in csv.DictReader(file)}


@pytest.mark.slow
def test_discover_then_predict(cli, truth, tmp_path):
    write("photos/Unlabeled/broken.jpg", "no image")
    status, printed = cli("discover", "photos", "--out", "found", *FLAGS)
    assert status == 0
    assert "32 images in 4 known categories\n16 images in 2 novel categories" in printed
    assert "ccuracy" not in printed
    understood = "007 (4), <b>é (4), =1+1 (4), owl (4).\n32 of 48 images have no label. No label is hidden"
    assert printed.index(understood) < printed.index("1 run")
    assert "evened out" not in printed
    assert "Unlabeled/broken.jpg: not a readable image" in printed
    assert list(read("found/left-out.csv")) == ["Unlabeled/broken.jpg"]

    rows = read("found/assignments.csv")
    assert list(rows) == sorted(truth)
    pairs = {(truth[path], row["category"], row["novel"]) for path, row in rows.items()}
    assert sorted(pairs)[:4] == [
        (0, "007", "false"),
        (1, "'=1+1", "false"),
        (2, "owl", "false"),
        (3, "<b>é", "false"),
    ]
    assert sorted(pair[1:] for pair in sorted(pairs)[4:]) == [("novel-1", "true"), ("novel-2", "true")]
    assert all(0.5 < float(row["confidence"]) <= 1 for row in rows.values())
    page = Path("found/gallery.html").read_text(encoding="utf-8")
    assert (page.count('src="data:image/jpeg'), page.count("<section")) == (44, 6)
    assert "&lt;b&gt;é" in page
    assert "<b>" not in page
    assert not gcdbench.plan("found/config.yaml", "found").tasks

    Path("new").mkdir()
    for number, path in enumerate(rows):
        shutil.copy(f"photos/{path}", f"new/{number:02d}.jpg")
    write("new/broken.png", "")
    for gone in ("photos", tmp_path / "cache"):
        shutil.rmtree(gone)
    status, printed = cli("predict", Path("found").rename("moved"), "new", "--out", "sub/new.csv")
    assert status == 0
    assert "left out broken.png" in printed
    assert [row["category"] for row in read("sub/new.csv").values()] == [
        row["category"] for row in rows.values()
    ]
    assert not (tmp_path / "cache").exists()


def test_a_table_gives_its_folders_result_and_renamed_classes_need_no_new_run(truth):
    first = gcdbench.discover("photos", "found", classes=6, overrides=TINY)
    for suffix in ("", " bird"):
        labels = {path: "" if path[0] == "U" else path.partition("/")[0] + suffix for path in truth}
        write(
            "photos/t.csv",
            "".join(["path,label\n", *(f"{path},{label}\n" for path, label in labels.items())]),
        )
        second = gcdbench.discover("photos/t.csv", "found", classes=6, overrides=TINY)
        assert second.record.training == first.record.training
        assert second.record.known_names == [name + suffix for name in sorted(KNOWN)]
    assert list(second.assignments.category.str.removesuffix(" bird")) == list(first.assignments.category)
    write("photos/paths.csv", "path\nowl/2 é.png\n")
    for images in ("photos/paths.csv", "photos/owl/2 é.png"):
        assert list(gcdbench.predict("found", images).assignments.category) == ["owl bird"]


def test_with_every_image_labelled_some_labels_are_hidden_and_scored(cli, truth):
    pixels = np.stack([np.asarray(Image.open(f"photos/{path}")) for path in truth])
    np.savez("all.npz", images=pixels, labels=list(truth.values()), class_names=list("abcdef"))
    status, printed = cli("discover", "all.npz", "--classes", 6, *FLAGS)
    assert status == 0
    assert "hidden as a test. Accuracy on those: All 100.0" in printed
    np.savez("new.npz", images=pixels[:3])
    assert list(gcdbench.predict("results/all", "new.npz").assignments.category) == ["a", "b", "c"]


@pytest.mark.slow
@pytest.mark.parametrize("method", [*METHODS, "frozen"])
def test_predict_serves_every_method_and_evaluator_without_the_cache(method, truth, out, tmp_path):
    outputs = registry.get("method", method).outputs
    evaluators = [name for name in registry.names("evaluator") if build("evaluator", name).output in outputs]
    settings = {
        "dataset__root": "photos",
        "num_classes": 6,
        "training__lr": 1e-4,
        "grid": {"evaluator": evaluators},
    }
    records = gcdbench.run(
        tiny_config(dataset="folder", method=method, ffn="consensus", **settings), out
    ).records
    shutil.rmtree(tmp_path / "cache", ignore_errors=method == "frozen")
    assert len(records) == len(evaluators)
    for record in records:
        folder = out / "runs" / record.hash
        with (folder / "assignments.csv").open(encoding="utf-8") as file:
            rows = {row["image"].lstrip("'"): row for row in csv.DictReader(file)}
        found = gcdbench.predict(folder, "photos").assignments
        assert (
            len({(rows[row.path]["cluster"], row.category) for row in found.itertuples()})
            == (len(set(found.category)))
            == len({row["cluster"] for row in rows.values()})
        )
        if record.spec["evaluator"]["name"] != "classifier" and method != "sptnet":
            assert all(
                row.category == KNOWN[truth[row.path]] for row in found.itertuples() if truth[row.path] < 4
            )
    with pytest.raises(InputError, match=f"holds {len(records)} runs. Give one"):
        gcdbench.predict(out, "photos")


def test_predict_replaces_its_own_output_and_reads_a_table_as_it_is_told(truth):
    gcdbench.discover("photos", "found", classes=6, overrides=[*TINY, "training.epochs=1"])
    for _ in range(2):
        assert len(gcdbench.predict("found", "photos", "photos/predictions.csv").assignments) == 48
    with pytest.raises(InputError, match="would be overwritten"):
        gcdbench.predict("found", "photos", "found/assignments.csv")
    write("t.csv", "фото\n2 é.png\n".encode("utf-16-le"))
    settings = ["dataset.encoding=utf-16-le", "path_column=фото", "image_folder=photos/owl"]
    assert list(gcdbench.predict("found", "t.csv", overrides=settings).assignments.category) == ["owl"]
    # Predictions in the folder are not taken for its labels.
    assert gcdbench.prepare_data("folder", "photos").labelled == 16


def test_a_class_named_na_stays_text_once_it_is_said_to_be_a_class(truth):
    Path("photos/owl").rename("photos/NA")
    settings = [*TINY, "training.epochs=1"]
    with pytest.raises(InputError, match="'NA' may be a class"):
        gcdbench.discover("photos", "found", classes=6, overrides=settings)
    found = gcdbench.discover("photos", "found", classes=6, overrides=[*settings, "dataset.unlabelled=[]"])
    assert found.assignments.set_index("path").category["NA/2 é.png"] == "NA"
    assert read("found/assignments.csv")["NA/2 é.png"]["category"] == "NA"
    assert set(gcdbench.predict("found", "photos/NA", "new.csv").assignments.category) == {"NA"}
    assert {row["category"] for row in read("new.csv").values()} == {"NA"}


def test_discover_reads_the_images_as_it_is_told_and_follows_their_present_names(truth):
    Path("photos/Unlabeled").rename("photos/rest")
    settings = [*TINY, "training.epochs=1", "dataset.unlabelled=rest"]
    first = gcdbench.discover("photos", "found", classes=6, overrides=settings)
    a, b = Path("photos/rest/4 é.png"), Path("photos/rest/5 é.png")
    content = a.read_bytes()
    a.write_bytes(b.read_bytes())
    b.write_bytes(content)
    second = gcdbench.discover("photos", "found", classes=6, overrides=settings)
    before, after = first.assignments.set_index("path").category, read("found/assignments.csv")
    assert second.record.hash == first.record.hash
    assert before["rest/4 é.png"] == after["rest/5 é.png"]["category"] != after["rest/4 é.png"]["category"]


def test_a_long_tail_keeps_its_small_novel_class_and_its_large_one_whole(cli):
    sizes, random = [40, 8, 60, 6], np.random.default_rng(0)
    labels = np.repeat(range(4), sizes)
    pixels = (np.array(COLOURS)[labels, None, None] + random.normal(0, 10, (114, 20, 20, 3))).clip(0, 255)
    np.savez("tail.npz", images=pixels.astype(np.uint8), labels=labels)
    status, printed = cli("discover", "tail.npz", "--classes", 4, *FLAGS, "--set", "training.epochs=1")
    assert (status, "not evened out" in printed) == (0, True)
    assert sorted(
        Counter(row["category"] for row in read("results/tail/assignments.csv").values()).values()
    ) == sorted(sizes)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([15] * 25, True),
        ([11, 19, 14, 16, 12], True),
        ([1, 3], True),
        ([7], True),
        ([20, 4], False),
        ([90, 40, 20, 9], False),
    ],
)
def test_balancing_is_chosen_from_the_labelled_images_alone(sizes, expected):
    labels = np.repeat(range(len(sizes)), sizes)
    assert looks_balanced(labels) == looks_balanced(np.append(labels, [-1] * 500)) == expected


ADDON = """
import torch
from gcdbench.extend import Addon, register

@register("addon", "shift")
class Shift(Addon):
    "Moves the features by a learnt amount that starts from the first class's name."

    uses_class_names = True

    def __init__(self, params, setup):
        super().__init__(params, setup)
        self.length = len(setup.known_names[0])
        self.shift = torch.nn.Parameter(torch.ones(setup.width))

    def change_features(self, features):
        return features + self.length * self.shift
"""


def test_a_run_with_add_ons_that_read_class_names_gives_its_own_features_again(truth, out):
    config = tiny_config(dataset="folder", dataset__root="photos", num_classes=6, addons=["lora", "shift"])
    with registry.isolated():
        (record,) = gcdbench.run(config, out, plugins=[write("shift.py", ADDON)]).records
    with pytest.raises(InputError, match=r"addon 'shift' is a plugin. Give its file as --plugin"):
        gcdbench.load_model(out)
    model = gcdbench.load_model(out, plugins=["shift.py"])
    with (out / "runs" / record.hash / "assignments.csv").open(encoding="utf-8") as file:
        images = [f"photos/{row['image'].lstrip(chr(39))}" for row in csv.DictReader(file)]
    expected = stored(out, record, "outputs")["features"]
    torch.testing.assert_close(model(model.preprocess(images))["features"], expected, atol=0.02, rtol=0.01)
    assert not any(weight.requires_grad for weight in model.addons.parameters())
    assert len(gcdbench.predict(out, "photos").assignments) == 48


def test_a_run_without_weights_says_how_to_get_them(truth):
    settings = [*TINY, "training.epochs=1"]
    found = gcdbench.discover(
        "photos", "found", classes=6, overrides=[*settings, "training.keep_weights=false"]
    )
    assert len(found.assignments) == 48
    for use in (lambda: gcdbench.predict("found", "photos"), lambda: gcdbench.load_model("found")):
        with pytest.raises(InputError, match=r"no trained weights.*training.keep_weights=true"):
            use()
    gcdbench.discover("photos", "found", classes=6, overrides=[*settings, "training.keep_weights=true"])
    assert len(gcdbench.predict("found", "photos").assignments) == 48


def test_predict_refuses_another_backbone(truth, monkeypatch):
    gcdbench.discover("photos", "found", classes=6, overrides=TINY)
    monkeypatch.setattr(Tiny, "fingerprint", lambda self: "other")
    with pytest.raises(InputError, match="not those that the run was trained on"):
        gcdbench.predict("found", "photos")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("discover fotos", "does not exist. Did you mean .*photos"),
        ("discover photos --classes 3", "--classes: 3 is fewer than the 4 known classes"),
        ("discover photos --classes 500", "only 48 images"),
        ("discover photos --out mine", "assignments.csv would be overwritten"),
        ("discover photos --set seeds=[0,1]", "makes one run"),
        ("discover photos --set search.samples=2", "--set search=none"),
        ("discover photos --set select=validation", "--set select=none"),
        ("discover photos --set baseline.method=frozen", "--set baseline=none"),
        ("discover photos/owl", "images in no class folder"),
        ("predict photos photos", "holds no finished run"),
        ("predict photos mine/assignments.csv --out mine/assignments.csv", "is the input"),
        ("predict photos photos --out mine", "is a folder"),
        ("predict mine photos --out mine/assignments.csv", "belongs to the input"),
        ("predict mine photos/owl --out new.xlsx", "cannot write a .xlsx file"),
        ("predict mine photos --out photos/no-suffix", "belongs to the input"),
        ("predict mine photos --set encoding=gbk", "is not one"),
        ("discover tables/leaderboard.csv --out tables", "is the input"),
    ],
)
def test_bad_input_is_explained_and_nothing_is_written(arguments, message, cli, truth, tmp_path):
    write("mine/assignments.csv", "my own work")
    write("tables/leaderboard.csv", "path,label")
    write("photos/no-suffix", "notes")
    before = sorted(tmp_path.rglob("*"))
    status, printed = cli(*arguments.split())
    assert status == 2
    assert re.search(message, printed), printed
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(("known", "classes"), [(1, 2), (2, 2), (2, None), (2, 4)])
def test_a_handful_of_images_is_enough(known, classes):
    for row, folder in enumerate([*"ab"[:known], "unlabelled", "unlabelled"]):
        write(f"few/{folder}/{row}.png", encoded(Image.new("RGB", (9, 9), COLOURS[row])))
    found = gcdbench.discover("few", "few/found", classes=classes, overrides=TINY).assignments
    assert list(found.category[:known]) == list("ab"[:known])
    assert gcdbench.discover("few", "few/found", classes=classes, overrides=TINY).assignments.equals(found)


def test_a_failed_training_exits_with_1(cli, truth):
    status, printed = cli("discover", "photos", *FLAGS, "--set", "training.lr=1e30")
    assert status == 1
    assert "Traceback" not in printed


def test_novel_names_avoid_those_of_known_classes():
    assert category_names([2, 0, 1], {0: "Novel-1"}) == {2: "novel-2", 0: "Novel-1", 1: "novel-3"}


@pytest.mark.parametrize(
    ("images", "machine", "expected"),
    [
        (1500, Machine(2, False, False, 10**11), ("dinov2-vits14", 112, 2, 128)),
        (200, Machine(2, False, False, 10**11), ("dinov2-vits14", 224, 2, 25)),
        (1500, Machine(16, False, False, 10**11), ("dinov2-vits14", 224, 2, 128)),
        (1500, Machine(8, True, True, 10**12), ("dinov2-vitb14", 224, 4, 128)),
        (10**5, Machine(8, True, True, 10**12), ("dinov2-vitb14", 224, "live", 128)),
    ],
)
def test_the_defaults_suit_the_machine(images, machine, expected):
    (spec,) = GridSpec.load(config_for({"name": "digits"}, images, None, machine)).runs()
    assert (
        spec.backbone.name,
        spec.backbone.image_size,
        spec.training.views,
        spec.training.batch_size,
    ) == expected
