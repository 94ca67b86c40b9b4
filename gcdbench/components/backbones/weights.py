"""Locates pretrained weights on the Hugging Face hub or in a user's file, and reads their tensors."""

import argparse
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from gcdbench.core.errors import InputError, first_few
from gcdbench.core.keys import file_digest

_FILE = "model.safetensors"
_FILES_OF_A_FOLDER = (_FILE, "pytorch_model.bin")
_OTHER_FRAMEWORKS = (".npz", ".h5", ".keras", ".msgpack", ".onnx", ".gguf", ".pdparams")
_SHARD = re.compile(r".*(-\d+-of-\d+\.\w+|\.index\.json|\.distcp)")
_ADAPTER_FILE = re.compile(r"adapter_(config\.json|model\.\w+)")
_SAVE_WHOLE = (
    "Load the model with the library that saved it, and give the file of torch.save(model.state_dict(), "
    "'weights.pth')."
)
MERGE_ADAPTERS = (
    "Merge them into the model and give that, as in PEFT's model.merge_and_unload().save_pretrained(DIR)."
)
_TORCH_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".pkl", ".tar")


@dataclass(frozen=True)
class HubWeights:
    """The `model.safetensors` of a repository on the hub.

    Attributes:
        repository: The repository's name.
        sha256: The file's hash. With it, the runs' hashes are known before any download.
        revision: The commit that has this file, so that a later upload cannot take its place.
    """

    repository: str
    sha256: str | None = None
    revision: str | None = None

    def __str__(self) -> str:
        return self.repository

    def fingerprint(self) -> str:
        return self.sha256 or (file_digest(path) if (path := self.on_disk()) else f"{self}, not downloaded")

    @property
    def is_identified(self) -> bool:
        """Whether the fingerprint is final. That of a file without a pinned hash needs its download."""
        return bool(self.sha256 or self.on_disk())

    def on_disk(self) -> Path | None:
        """Returns the file if the hub's cache has it. No server is contacted."""
        from huggingface_hub import try_to_load_from_cache

        if isinstance(found := try_to_load_from_cache(self.repository, _FILE, revision=self.revision), str):
            return Path(found)
        # A cache that was filled from another commit will do, if it has the very same file.
        found = self.revision and try_to_load_from_cache(self.repository, _FILE)
        return Path(found) if isinstance(found, str) and file_digest(Path(found)) == self.sha256 else None

    def path(self) -> Path:
        """Returns the file after checking its hash. It is downloaded if the hub's cache lacks it."""
        from huggingface_hub import hf_hub_download

        try:
            path = self.on_disk() or Path(hf_hub_download(self.repository, _FILE, revision=self.revision))
        except Exception as error:  # the hub's client raises its own, its HTTP library's and the system's
            raise InputError(
                f"backbone: the weights of {self} are not cached. {self._advice(error)}"
            ) from None
        if self.sha256 not in (None, file_digest(path)):
            raise InputError(
                f"backbone: {path} is not the published {self} (SHA-256 {self.sha256}). "
                f"Delete {path.resolve()} to download it again."
            )
        return path

    def _advice(self, error: BaseException) -> str:
        # The client wraps some HTTP errors in one about its cache.
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        status = next((response.status_code for response in responses if response is not None), None)
        copy = f"set backbone.weights to a copy of their {_FILE}"
        if status in (401, 403, 404):
            return (
                f"The hub refuses them (HTTP {status}). See https://huggingface.co/{self}: a gated model "
                f"needs its terms accepted and HF_TOKEN set. Otherwise {copy}, or to the authors' checkpoint."
            )
        return (
            f"The download failed ({type(error).__name__}). Run `gcdbench weights` where huggingface.co can "
            f"be reached, set HF_HOME to a cache that has them, or {copy}."
        )


@dataclass(frozen=True)
class LocalWeights:
    """A user's checkpoint, or a folder that holds `model.safetensors` or `pytorch_model.bin`."""

    location: Path
    is_identified = True

    def __str__(self) -> str:
        return str(self.location)

    def fingerprint(self) -> str:
        return file_digest(self.path())

    def on_disk(self) -> Path:
        return self.path()

    def path(self) -> Path:
        path = self.location
        if not path.exists():
            raise InputError(
                f"backbone.weights: {path} does not exist. Give a .safetensors, .pth, .pt or .bin file, or a "
                "model's folder."
            )
        names = sorted(each.name for each in path.iterdir()) if path.is_dir() else [path.name]
        if path.is_dir() and (name := next(filter(names.__contains__, _FILES_OF_A_FOLDER), None)):
            return path / name
        if any(map(_ADAPTER_FILE.fullmatch, names)):
            raise InputError(
                f"backbone.weights: {path} holds only adapters, not a backbone. {MERGE_ADAPTERS}"
            )
        if any(map(_SHARD.fullmatch, names)):
            raise InputError(
                f"backbone.weights: {path} is from a model that was saved in shards. {_SAVE_WHOLE}"
            )
        if path.is_dir():
            raise InputError(
                f"backbone.weights: {path} has no {' or '.join(_FILES_OF_A_FOLDER)}. Give the file of the "
                f"weights itself. The folder holds:\n{first_few(names) or '  nothing'}"
            )
        return path


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Returns every tensor in a checkpoint. The keys of nested dictionaries are joined with dots."""
    with path.open("rb") as file:
        if file.read(100).startswith(b"version https://git-lfs"):
            raise InputError(
                f"backbone.weights: {path} is only Git LFS's pointer to the weights. Run `git lfs pull` "
                "there."
            )
    if path.suffix.lower() in _OTHER_FRAMEWORKS:
        raise InputError(
            f"backbone.weights: {path} is in another framework's format. Give the model's PyTorch weights, "
            "as a .safetensors or .pth file."
        )
    if path.suffix.lower() in _TORCH_SUFFIXES:
        return _read_torch_file(path)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise InputError(
            f"backbone.weights: {path} is not a complete safetensors file ({error}). Get it again, or give "
            "it the extension .pth if torch.save wrote it."
        ) from None


def _read_torch_file(path: Path) -> dict[str, Tensor]:
    try:
        # Training scripts store their arguments beside the weights, and a Namespace holds only data.
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings(action="ignore"):
            return dict(_tensors_in(torch.load(path, map_location="cpu", weights_only=True)))
    except Exception as error:  # a damaged file raises nearly every kind
        refused = isinstance(error, pickle.UnpicklingError) and re.search(
            r"GLOBAL ([\w.]+) (was|whose)", str(error)
        )
        if refused:
            raise InputError(
                f"backbone.weights: {path} holds a Python object ({refused[1]}), and loading that could run "
                "code. If you trust the file, save the network alone, where KEY is its entry, such as "
                "'teacher' or 'model':\n"
                f"  torch.save(torch.load({str(path)!r}, 'cpu', weights_only=False)[KEY], 'weights.pth')\n"
                "If the file is a whole module, put .state_dict() in place of [KEY]."
            ) from None
        if _is_torchscript(path):
            raise InputError(
                f"backbone.weights: {path} is a TorchScript program, and loading that could run code. "
                f"{_SAVE_WHOLE}"
            ) from None
        raise InputError(
            f"backbone.weights: {path} is damaged, or is not a state dict that torch.save wrote "
            f"({type(error).__name__}). Get it again, or save the network's state_dict()."
        ) from None


def _is_torchscript(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
    return False


def _tensors_in(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name.removesuffix("."), value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _tensors_in(inner, f"{name}{key}.")
