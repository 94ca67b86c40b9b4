"""`backbone.weights` as the folder of a finished run."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from timm.models.vision_transformer import VisionTransformer

import gcdbench
from gcdbench import InputError
from gcdbench.components.backbones import dinov2, pretrained
from gcdbench.components.backbones.base import Architecture
from gcdbench.extend import Dataset, Listing, Picture
from gcdbench.store.records import RunRecord
from support import scramble, stored, tiny_config
from trees import encoded, noise, write


def small_vit(*_):
    return VisionTransformer(16, 4, embed_dim=16, depth=3, num_heads=2, num_classes=0, init_values=1.0)


@pytest.fixture(autouse=True)
def small(monkeypatch, register):
    class Small(pretrained.Pretrained):
        architecture, timm_name = Architecture(patch_size=4, width=16, depth=3), "small"
        published = dinov2.HubWeights("none")

    monkeypatch.setattr(pretrained, "skeleton", small_vit)
    register("backbone", "small")(Small)
    register("backbone", "other")(type("Other", (Small,), {}))
    save_file(scramble(small_vit(), 0.1).state_dict(), "start.safetensors")


def config(weights, **changes):
    return tiny_config(
        **{"backbone": "small", "training__views": "live"} | changes, backbone__weights=weights
    )


def finished(out, weights="start.safetensors", **changes):
    (record,) = gcdbench.run(config(weights, **changes), out).records
    return out / "runs" / record.hash, stored(out, record, "outputs")["features"]


def test_a_runs_folder_gives_its_network_also_with_lora_and_after_another_run(out):
    first, _ = finished(out)
    second, features = finished(out, first, addons=["lora"], backbone__trained_blocks=1)
    torch.testing.assert_close(finished(out, second, method="frozen")[1], features, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(finished(out, first, method="frozen")[1], features, atol=1e-3)


@pytest.mark.parametrize(
    ("earlier", "now", "message"),
    [
        ({}, {"dataset__split_seed": 1}, "labels of .* that are scored here"),
        ({}, {"dataset__images_per_class": 9}, "labels of .* that are scored here"),
        ({}, {"backbone": "other"}, "backbone.name: small"),
        ({"addons": ["vpt"]}, {}, "parent_method"),
        ({"training__keep_weights": False}, {}, "no trained weights"),
    ],
)
def test_a_run_that_cannot_serve_is_refused(earlier, now, message, out):
    folder, _ = finished(out, **earlier)
    with pytest.raises(InputError, match=message):
        gcdbench.plan(config(folder, **now), out)


def test_a_run_whose_own_start_has_changed_is_refused(out):
    folder, _ = finished(out)
    save_file(small_vit().state_dict(), "start.safetensors")
    with pytest.raises(InputError, match="has changed since"):
        gcdbench.plan(config(folder), out)


def photos(root, first_seed=0, prefix=""):
    for number in range(24):
        write(f"{root}/{'abcd'[number % 4]}/{prefix}{number:02}.png", encoded(noise(first_seed + number)))
    return {"dataset": "folder", "dataset__root": root}


def test_labelled_images_are_recognised_by_their_content_and_through_a_chain_of_runs(out):
    first, _ = finished(out, **photos("own"))
    Path("own/a/00.png").rename("own/a/00-renamed.png")
    assert finished(out, dataset="folder", dataset__root="own")[0] == first
    second, _ = finished(out, first, **photos("unrelated", first_seed=100), dataset__split_seed=1)
    renamed = photos("copy", prefix="x")
    Path("copy/d/x23.png").unlink()
    write(
        "t.csv", "path,label\n" + "".join(f"{p},{p.parent.name}\n" for p in sorted(Path("copy").glob("*/*")))
    )
    for run in (first, second):
        assert gcdbench.plan(config(run, **renamed), out).tasks  # the same images have a label
        for dataset in (renamed, {"dataset": "table", "dataset__root": "t.csv"}):
            with pytest.raises(InputError, match=f"{first.name} trained on the labels of .* scored here"):
                gcdbench.plan(config(run, **dataset, dataset__split_seed=1), out)


def test_a_label_of_a_held_out_image_is_refused(out, register):
    @register("dataset", "tested")
    class Tested(Dataset):
        def listing(self, first_seed=100):
            pictures = [
                Picture(str(each), Path(f"{first_seed}/{'abcd'[each % 4]}/{each:02}.png"))
                for each in range(24)
            ]
            return Listing(pictures, [each % 4 for each in range(24)])

        def held_out_listing(self):
            return self.listing(0)

    folder, _ = finished(out, **photos("0"))
    photos("100", first_seed=100)
    assert gcdbench.plan(config(folder, dataset="tested"), out).tasks
    with pytest.raises(InputError, match="labels of 6 images that are scored here"):
        gcdbench.plan(config(folder, dataset="tested", held_out=True), out)


def test_a_run_that_does_not_list_its_labelled_images_serves_only_on_its_own_split(out):
    folder, _ = finished(out)
    record = RunRecord.read(folder / "record.json")
    del record.files["labelled.txt"]
    record.write(folder / "record.json")
    assert gcdbench.plan(config(folder), out).tasks
    with pytest.raises(InputError, match="does not list its labelled images"):
        gcdbench.plan(config(folder, **photos("own")), out)


def test_a_continual_run_is_known_by_the_labels_of_its_first_stage(out):
    staged = config("start.safetensors", **photos("own"), continual__stages=1, training__batch_size=4)
    (record,) = gcdbench.run(staged, out).records
    folder = out / "runs" / record.hash
    assert gcdbench.plan(config(folder, **photos("unrelated", first_seed=100)), out).tasks
    with pytest.raises(InputError, match=r"labels of .* that are scored here"):
        gcdbench.plan(config(folder, **photos("copy", prefix="x")), out)
