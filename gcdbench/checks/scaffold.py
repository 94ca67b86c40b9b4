"""Writes a new component from its kind's template, with a config that compares it with a baseline."""

import os
import re
from importlib.resources import files
from pathlib import Path

from gcdbench.core import registry
from gcdbench.core.component import with_article
from gcdbench.core.errors import InputError
from gcdbench.core.files import require_writable
from gcdbench.core.plugins import modules

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_CONFIG = """\
# Compares {name} with a baseline. It is small, to run in minutes on a CPU, so its scores say little.
plugins: [{name}.py]
dataset: {{name: digits, images_per_class: 40}}
backbone: {{name: dinov2-vits14, image_size: 56}}
method: {{name: simgcd, hidden_width: 512}}
training: {{epochs: 10, batch_size: 32, views: 2, lr: 0.01}}
seeds: [0, 1, 2]
{comparison}
"""
_COMPARISONS = {
    "dataset": "grid:\n  dataset: [digits, NAME]",
    "backbone": "grid:\n  backbone: [dinov2-vits14, NAME]",
    "method": "grid:\n  method: [frozen, simgcd, NAME]",
    "ffn": "grid:\n  ffn: [standard, NAME]",
    "evaluator": "grid:\n  evaluator: [kmeans, NAME]",
    "estimator": "num_classes: estimate\ngrid:\n  estimator: [silhouette, NAME]",
    "augmentation": "grid:\n  augmentation: [crop, NAME]",
    "addon": "grid:\n  addons: [[], [NAME]]",
}


def write_component(kind: str, name: str, folder: Path) -> tuple[Path, Path]:
    """Writes `NAME.py` and `NAME.yaml` into a folder, and returns their paths."""
    name = name.removesuffix(".py")
    code, config = folder / f"{name}.py", folder / f"{name}.yaml"
    if not _NAME.fullmatch(name) or name.lower() in ("true", "false", "null"):
        raise InputError(
            f"{name!r} cannot name {with_article(kind)}. Use letters, digits and hyphens, such as my-{kind}."
        )
    for path in (code, config):
        if os.path.lexists(path):
            raise InputError(f"{path} exists, and is never overwritten. Choose another name or --out.")
    if name in registry.names(kind):
        raise InputError(
            f"There is {with_article(kind)} '{name}' already. Choose another name, such as my-{name}."
        )
    if not modules.may_be_a_plugin(name) or (
        (taken := modules.on_disk(name)) and not modules.is_local(taken.path)
    ):
        raise InputError(
            f"{name}.py would hide Python's module '{name}'. Choose another name, such as my-{name}."
        )
    require_writable(folder, "the new files", "Choose another --out.")

    template = (files("gcdbench") / "templates" / f"{kind}.py").read_text(encoding="utf-8")
    class_name = "".join(word[:1].upper() + word[1:] for word in re.split("[-_]", name))
    if re.search(rf"\b{class_name}\b", template) or class_name == "None":
        class_name = f"My{class_name}"
    texts = {
        code: template.replace("NewComponent", class_name).replace("new-component", name),
        config: _CONFIG.format(name=name, comparison=_COMPARISONS[kind].replace("NAME", name)),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    return code, config
