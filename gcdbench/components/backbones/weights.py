"""Where pretrained weights come from: the Hugging Face hub, or a user's file. Only safetensors are read."""

from dataclasses import dataclass
from pathlib import Path

from gcdbench.core.errors import InputError
from gcdbench.core.keys import file_digest

_FILE = "model.safetensors"
_PICKLES = (".pth", ".pt", ".bin", ".ckpt", ".pkl", ".tar")


@dataclass(frozen=True)
class HubWeights:
    repository: str
    sha256: str | None = None
    """With it, keys are known before any download, and a changed upload cannot move scores."""

    def __str__(self) -> str:
        return self.repository

    def fingerprint(self) -> str:
        return self.sha256 or (file_digest(path) if (path := self.at_hand()) else f"{self}, not downloaded")

    def at_hand(self) -> Path | None:
        """Asks no server."""
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.repository, _FILE)
        return Path(found) if isinstance(found, str) else None

    def path(self) -> Path:
        """The checked file, downloaded if the hub's cache lacks it."""
        from huggingface_hub import hf_hub_download

        try:
            path = self.at_hand() or Path(hf_hub_download(self.repository, _FILE))
        except Exception as error:  # the hub's client raises its own, its HTTP library's and the system's
            raise InputError(
                f"backbone: the weights of {self} are not cached, and the download failed "
                f"({type(error).__name__}). Connect to huggingface.co once, set HF_HOME to a cache that has "
                f"them, or set backbone.weights to a copy of their {_FILE}."
            ) from None
        if self.sha256 not in (None, file_digest(path)):
            raise InputError(
                f"backbone: {path} is not the published {self} (SHA-256 {self.sha256}). "
                f"Delete {path.resolve()} to download it again."
            )
        return path


@dataclass(frozen=True)
class LocalWeights:
    location: Path

    def __str__(self) -> str:
        return str(self.location)

    def fingerprint(self) -> str:
        return file_digest(self.path())

    def at_hand(self) -> Path:
        return self.path()

    def path(self) -> Path:
        path = self.location / _FILE if self.location.is_dir() else self.location
        if not path.is_file():
            raise InputError(
                f"backbone.weights: {path} does not exist. Give a .safetensors file, or a folder with "
                f"{_FILE}."
            )
        if path.suffix in _PICKLES:
            raise InputError(
                f"backbone.weights: {path} is a pickle, which can run code and is never opened. If you "
                "trust it, convert it: safetensors.torch.save_file(torch.load(PATH, weights_only=True), "
                "'w.safetensors')."
            )
        return path
