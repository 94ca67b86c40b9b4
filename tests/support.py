"""A tiny backbone and small builders, so that most tests need no download."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer

from gcdbench import RunSpec
from gcdbench.components.backbones.base import Architecture, Backbone
from gcdbench.components.network.encoder import Encoder
from gcdbench.config.paths import nest
from gcdbench.core import registry
from gcdbench.core.files import cache_folder
from gcdbench.core.settings import flatten
from gcdbench.engine.stage import unwatched
from gcdbench.engine.stages.chain import Splits, bind
from gcdbench.grid.worker import execute
from gcdbench.methods.base import Setup
from gcdbench.store.records import OutputFolder

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"
VARIANTS = [
    "standard",
    "moe",
    "consensus",
    "consensus-no-dominant",
    "consensus-no-contextual",
    "consensus-no-scheduler",
]
STATIC = [name for name in registry.names("method") if "static" in registry.get("method", name).protocols]
METHODS = [name for name in STATIC if registry.get("method", name).trains]
WIDTH, PATCHES, HIDDEN = 16, 16, 64

needs_shared_data = pytest.mark.skipif(
    not SHARED_DATA.is_dir(), reason="CUB may not be shipped, and ../shared/data is absent"
)


@registry.register("backbone", "tiny")
class Tiny(Backbone):
    """Three blocks with random weights, which are stored because torch's versions draw different ones.

    No bias is zero and no scale is one, since those would hide a forgotten term. The weights are large enough
    for the class token to depend on what is where in the image.
    """

    citation = "tests"
    weights_file = "tiny.safetensors"
    architecture = Architecture(patch_size=4, width=WIDTH, depth=3)

    def fingerprint(self):
        return "tiny"

    def load(self):
        with torch.random.fork_rng():
            model = VisionTransformer(
                img_size=self.params.image_size,
                patch_size=4,
                embed_dim=WIDTH,
                depth=3,
                num_heads=2,
                init_values=1.0,
                num_classes=0,
                reg_tokens=self.architecture.prefix_tokens - 1,
            )
        weights = load_file(ROOT / "tests" / "weights" / self.weights_file)
        weights["pos_embed"] = resample_abs_pos_embed(
            weights["pos_embed"], model.patch_embed.grid_size, num_prefix_tokens=model.num_prefix_tokens
        )
        model.load_state_dict(weights)
        return model.eval()


@registry.register("backbone", "tiny-reg")
class TinyWithRegisters(Tiny):
    """The same with two register tokens."""

    weights_file = "tiny-reg.safetensors"
    architecture = Architecture(patch_size=4, width=WIDTH, depth=3, prefix_tokens=3)


# As built-ins, so that no test's runs count as a plugin's.
registry.treat_as_built_in("backbone", "tiny")
registry.treat_as_built_in("backbone", "tiny-reg")


@torch.no_grad()
def scramble(module, deviation=0.3):
    for weight in module.parameters():
        weight.add_(deviation * torch.randn_like(weight))
    return module


def tiny_config(**changes):
    """A run of under a second. Write `ffn__K=3` for `ffn.K`."""
    config = flatten(
        {
            "dataset": {"name": "digits", "images_per_class": 8},
            "backbone": {"name": "tiny", "image_size": 16, "trained_blocks": 2},
            "method": {"name": "simgcd"},
            "training": {"epochs": 2, "batch_size": 24, "views": 3, "precision": "float32", "lr": 0.05},
        }
    )
    for key, value in changes.items():
        path = key.replace("__", ".")
        if path == "dataset":
            del config["dataset.images_per_class"]
        config[f"{path}.name" if path in registry.KINDS else path] = value
    method = registry.get("method", config["method.name"])
    widths = {"hidden_width": 32, "projection_width": 8, "output_width": 64}
    config = {
        f"method.{name}": widths[name] for name in widths if name in method.Params.model_fields
    } | config
    if "pixels" in method.reads and "training__views" not in changes:
        config["training.views"] = "live"
    if "primitives" in registry.get("ffn", config.get("ffn.name", "standard")).Params.model_fields:
        config = {"ffn.primitives.epochs": 2, "ffn.primitives.decoder_width": 16} | config
    if "fit" in registry.get("ffn", config.get("ffn.name", "standard")).Params.model_fields:
        config = {"ffn.fit.steps": 4} | config
    return config


def continual_config(**changes):
    """Happy on four known digits, and then on three more in each of two stages."""
    stages = {"continual__stages": 2, "continual__epochs": 2, "continual__earlier_images": 2}
    sizes = {"dataset__images_per_class": 15, "dataset__known_classes": 4, "training__batch_size": 12}
    return tiny_config(**{"method": "happy"} | stages | sizes | changes)


def tiny_spec(**changes):
    return RunSpec.parse(nest(tiny_config(**changes)))


def tiny_encoder(reads=(), **changes):
    spec = tiny_spec(**changes)
    return Encoder(registry.build("backbone", spec.backbone), spec.ffn, frozenset(reads), None)


def tiny_run(out, **changes):
    """The last stage of a run, from which the others hang."""
    return bind([tiny_spec(**changes)], OutputFolder(out), cache_folder())[0]


def make(*stages):
    for wanted in stages:
        for stage in wanted.missing(set()):
            stage.ensure(unwatched)


def last_event(task, emit=lambda event: None):
    """Executes a task as a Ray trial would, from its specs."""
    events = []
    execute([task], lambda event: emit(event) if event.state == "running" else events.append(event), Splits())
    return events[0]


def tiny_trainer(out, **changes):
    training = tiny_run(out, **changes).training
    make(*training.needs)
    return training.trainer()


def bare_method(
    name, *, known=5, classes=10, epochs=200, steps=46, width=WIDTH, image_size=16, patch_size=4, **params
):
    """A method on its own, with its parameters' defaults."""
    method = registry.get("method", name)
    setup = Setup(None, width, image_size, patch_size, known, classes, epochs, steps)
    narrow = {"hidden_width": 8} if "hidden_width" in method.Params.model_fields else {}
    return method(method.Params(name=name, **narrow | params), setup)


def build(kind, name, **params):
    component = registry.get(kind, name)
    return component(component.Params(name=name, **params))


def stored(out, record, name):
    return load_file(out / "trainings" / record.training / f"{name}.safetensors")


def weights_of(trainer):
    parts = {"": trainer.model.encoder, **trainer.model.heads()}
    named = [pair for prefix, part in parts.items() for pair in part.named_parameters(prefix)]
    return {name: weight.detach().clone() for name, weight in named}


def assert_identical(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def blobs(count=120, classes=6, known=3, spread=0.05):
    """Classes in shuffled order and of any length, with half of the known ones' rows labelled."""
    truth = torch.arange(count).remainder(classes)[torch.randperm(count)]
    rows = (torch.eye(classes)[truth] + spread * torch.randn(count, classes)) * (
        0.1 + 10 * torch.rand(count, 1)
    )
    return rows, torch.where((truth < known) & (torch.arange(count) % 2 == 0), truth, -1), truth


def random_masks(images, slots, dtype=torch.float32):
    return (3 * torch.randn(images, PATCHES, slots, dtype=dtype)).softmax(dim=-1)


def golden(name):
    folder = os.environ.get("GCDBENCH_GOLDEN")
    path = Path(folder or ROOT / "tests" / "golden") / f"{name}.json"
    if folder and not path.exists():
        pytest.skip(f"GCDBENCH_GOLDEN has no {path.name}")
    return json.loads(path.read_text())


def tiny_overrides():
    """Shrinks a config that is written for DINOv2."""
    return [
        "backbone=tiny",
        "backbone.image_size=16",
        "dataset.images_per_class=6",
        "training.epochs=2",
        "seeds=0",
    ]


class LeavesAMark:
    """Makes a file if it is ever unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def code_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"))
