"""`backbone.weights` as training scripts save them, and the download of published weights."""

import argparse
import re
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from timm.models.vision_transformer import VisionTransformer

import gcdbench
from gcdbench import InputError
from gcdbench.components.backbones import dinov2, pretrained
from gcdbench.components.backbones.weights import HubWeights
from gcdbench.core.keys import file_digest
from support import LeavesAMark, assert_identical, build, scramble, tiny_config
from trees import write


def small_vit(*_):
    return VisionTransformer(28, 14, embed_dim=8, depth=4, num_heads=1, num_classes=0, init_values=1.0)


STATE, OTHER = (scramble(small_vit()).state_dict() for _ in range(2))
HEAD = {"mlp.0.weight": torch.zeros(2, 8)}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(pretrained, "skeleton", small_vit)


def under(prefix, state=STATE):
    return {prefix + name: tensor for name, tensor in state.items()}


def renamed(pattern, replacement):
    return {re.sub(pattern, replacement, name): tensor for name, tensor in STATE.items()}


def load(file="w.pth", **params):
    return build("backbone", "dinov2-vits14", image_size=28, weights=file, **params).load().state_dict()


DINO = {
    "student": under("module.backbone.", OTHER) | under("module.head.", HEAD),
    "teacher": under("backbone.") | under("head.", HEAD),
    "args": argparse.Namespace(arch="vit_small"),
}
CHECKPOINTS = {
    "bare": STATE,
    "dino": DINO,
    "simgcd": {"model": under("0.") | under("1.", HEAD), "optimizer": {"state": {0: HEAD}}, "epoch": 200},
    "lightning": {"state_dict": under("net.encoder.") | under("net.", HEAD)},
    "compiled and parallel": under("_orig_mod.module."),
    "wrapped blocks": renamed(r"^(blocks\.\d\.)", r"\1_checkpoint_wrapped_module."),
    "chunked blocks": under(
        "backbone.", renamed(r"^blocks\.(\d)", lambda m: f"blocks.{int(m[1]) // 2}.{m[1]}")
    ),
}


@pytest.mark.parametrize("checkpoint", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_the_backbone_is_found_under_any_nesting(checkpoint):
    torch.save(checkpoint, "w.pth")
    assert_identical(load(), STATE)


def test_a_setting_chooses_between_several_networks_and_enters_the_hash():
    save_file(under("model.") | under("ema.", OTHER), "w.safetensors")
    with pytest.raises(InputError, match=r"backbone.weights_prefix: .*\n  'ema'\n  'model'"):
        load("w.safetensors")
    assert_identical(load("w.safetensors", weights_prefix="ema"), OTHER)
    torch.save(DINO, "w.pth")
    assert_identical(load(weights_prefix="student"), OTHER)
    plain, student = (build("backbone", "dinov2-vits14", weights_prefix=each) for each in (None, "student"))
    assert student.params.identity() == plain.params.identity() | {"weights_prefix": "student"}


def test_two_files_on_an_axis_give_two_runs_and_a_copy_gives_none(out):
    for name, state in {"a.pt": STATE, "b.pt": OTHER}.items():
        torch.save(state, name)
    write("copy.pt", Path("a.pt").read_bytes())
    config = tiny_config(backbone="dinov2-vits14", backbone__image_size=28, method="frozen")
    hashes = gcdbench.plan(config | {"grid": {"backbone.weights": ["a.pt", "b.pt", "copy.pt"]}}, out).hashes
    assert hashes[0] == hashes[2] != hashes[1]


def test_a_file_that_could_run_code_is_refused():
    torch.save({"model": STATE, "extra": LeavesAMark()}, "w.pth")
    with pytest.raises(InputError, match="holds a Python object"):
        load()
    assert not Path("unpickled").exists()
    assert argparse.Namespace not in torch.serialization.get_safe_globals()


def test_the_printed_conversion_works_on_a_checkpoint_like_dinos():
    torch.save(DINO | {"optimizer": {"param_groups": [{"lr": np.float64(0.1)}]}}, "full.pth")
    with pytest.raises(InputError, match=r"Python object \(numpy") as caught:
        load("full.pth")
    exec(str(caught.value).splitlines()[1].strip(), {"torch": torch, "KEY": "teacher"})
    assert_identical(load("weights.pth"), STATE)


def test_a_models_folder_may_hold_only_a_bin():
    torch.save(OTHER, write("model/training_args.bin", ""))
    torch.save(STATE, "model/pytorch_model.bin")
    assert_identical(load("model"), STATE)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("m/open_clip_pytorch_model.bin", "", r"Give the file.*\n  open_clip_pytorch_model.bin"),
        ("m/model-00001-of-00002.safetensors", "", "saved in shards"),
        ("m/__0_0.distcp", "", "saved in shards"),
        ("m/model.safetensors", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("m.npz", "", "another framework's format"),
    ],
)
def test_other_forms_of_weights_are_named(file, content, cause):
    write(file, content)
    with pytest.raises(InputError, match=cause):
        load(file.partition("/")[0])


@pytest.mark.slow
def test_what_peft_saves_is_named_and_loads_once_it_is_merged():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(small_vit(), peft.LoraConfig(target_modules=["qkv"], init_lora_weights=False))
    model.save_pretrained("adapter")
    torch.save({"state_dict": model.state_dict()}, "whole.ckpt")
    torch.save(peft.get_peft_model_state_dict(model), "lora.pth")
    for file in ("adapter", "adapter/adapter_model.safetensors", "whole.ckpt", "lora.pth"):
        with pytest.raises(InputError, match=r"adapters.*merge_and_unload"):
            load(file)
    torch.save(merged := model.merge_and_unload().state_dict(), "w.pth")
    assert_identical(load(), merged)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_file_is_not_called_damaged():
    torch.jit.script(torch.nn.Linear(1, 1)).save("w.pt")
    with pytest.raises(InputError, match="is a TorchScript program"):
        load("w.pt")


def test_a_mismatch_shows_the_names_found_beside_those_expected():
    torch.save({"visual.conv1.weight": torch.zeros(1)}, "w.pth")
    with pytest.raises(
        InputError, match=r"expected:\n  visual.conv1.weight\nExpected, but not found:\n  cls_token"
    ):
        load()


@pytest.fixture
def hub(monkeypatch):
    """A hub whose main branch has moved on from the pinned commit, and a cache of what was downloaded."""
    files, cache = {"pinned": Path("old.safetensors"), None: Path("new.safetensors")}, {}
    save_file(STATE, files["pinned"])
    save_file(OTHER, files[None])

    def download(repository, file, revision):
        return cache.setdefault(revision, str(files[revision]))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(
        huggingface_hub, "try_to_load_from_cache", lambda *_, revision=None: cache.get(revision)
    )
    published = HubWeights("a/b", file_digest(files["pinned"].absolute()), "pinned")
    monkeypatch.setattr(dinov2.DinoV2Small, "published", published)
    return cache


def test_the_pinned_revision_is_fetched_without_training_even_if_a_later_one_is_cached(cli, hub):
    hub[None] = "new.safetensors"
    assert cli("weights", "dinov2-vits14") == (0, "dinov2-vits14 is ready: old.safetensors\n")


def test_the_same_file_from_another_revision_needs_no_download(hub):
    hub[None] = "old.safetensors"
    assert gcdbench.prepare_weights("dinov2-vits14") == {"dinov2-vits14": [Path("old.safetensors")]}
    assert list(hub) == [None]


def test_all_backbones_of_a_config_are_fetched_without_its_data(hub):
    write(
        "c.yaml",
        "dataset: {name: cub, root: absent}\nmethod: simgcd\ngrid: {backbone: [tiny, dinov2-vits14]}",
    )
    assert gcdbench.prepare_weights("c.yaml") == {"tiny": [], "dinov2-vits14": [Path("old.safetensors")]}
    with pytest.raises(InputError, match="Did you mean 'dinov2-vits14'"):
        gcdbench.prepare_weights("dinov2-vits1")


@pytest.mark.parametrize("status", [403, 404])
def test_a_refused_download_says_where_else_to_look(status, hub, monkeypatch):
    def refuse(*arguments, **options):
        cause = OSError()
        cause.response = SimpleNamespace(status_code=status)
        raise FileNotFoundError from cause

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(InputError, match=rf"HTTP {status}.*huggingface.co/a/b.*set backbone.weights"):
        gcdbench.prepare_weights("dinov2-vits14")
