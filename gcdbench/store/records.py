"""What an output folder stores, and the version of that format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from gcdbench.core.errors import DamagedError, InputError
from gcdbench.core.files import write_text
from gcdbench.core.keys import canonical, key_of, key_of_text
from gcdbench.core.settings import flatten
from gcdbench.store.integrity import is_intact

FORMAT = 2
"""Format 1 had no checksum, and is otherwise read as it is."""
SUBSETS = ("all", "known", "novel")
_HISTORY = '\n "history": ['


@dataclass(frozen=True)
class OutputFolder:
    root: Path

    @property
    def leaderboard(self) -> Path:
        return self.root / "leaderboard.csv"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def figures(self) -> Path:
        return self.root / "figures"

    @property
    def validation(self) -> "OutputFolder":
        """The candidates' runs, which must never rank beside the others."""
        return OutputFolder(self.root / "validation")

    @property
    def discovery(self) -> Path:
        return self.root / "discovery.json"

    def training(self, key: str) -> Path:
        return self.root / "trainings" / key

    def training_record(self, key: str) -> Path:
        return self.training(key) / "training.json"

    def curves(self, name: str) -> Path:
        return self.root / "tensorboard" / name

    def plan(self, key: str) -> Path:
        return self.root / "plans" / f"{key}.json"

    def plans(self) -> list[Path]:
        return sorted(self.root.glob("plans/*.json"))

    def failure(self, run_hash: str) -> Path:
        return self.root / "failures" / f"{run_hash}.json"

    def estimate(self, key: str) -> Path:
        return self.root / "estimates" / f"{key}.json"

    def record(self, run_hash: str) -> Path:
        return self.root / "runs" / run_hash / "record.json"

    def records(self) -> list[Path]:
        return sorted(self.root.glob("runs/*/record.json"), key=str)

    def log(self, name: str) -> Path:
        return self.root / "logs" / f"{name}.log"


def checkpoint_of(result: Path) -> Path:
    return result.with_suffix(".checkpoint")


def require_known_format(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise InputError(
            f"{path} has format {found}, and this gcdbench reads up to {newest}. Upgrade gcdbench."
        )


class Stored(BaseModel):
    """A JSON file that carries its format's version, and a checksum of its values, whatever their layout."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    format: int = FORMAT

    def write(self, path: Path) -> None:
        content = json.loads(self.model_dump_json())
        content["checksum"] = key_of(content)
        # An epoch a line, as it is hashed, so that a leaderboard can check a history without parsing it.
        epochs = ",\n".join(f"  {canonical(entry)}" for entry in content.get("history", ()))
        text = json.dumps(content | ({"history": []} if epochs else {}), indent=1, ensure_ascii=False)
        write_text(
            path, (text.replace(f"{_HISTORY}]", f"{_HISTORY}\n{epochs}\n ]") if epochs else text) + "\n"
        )

    @classmethod
    def read(cls, path: Path, *, history: bool = True) -> Self:
        """Without `history` that may come back empty, which is many times quicker."""
        try:
            stored = path.read_bytes()
            content = None if history else _without_history(stored.decode())
            intact, content = content is not None, content or json.loads(stored)
            require_known_format(path, content["format"], FORMAT)
            checksum = content.pop("checksum", None)
            if intact or checksum == key_of(content) or (checksum is None and content["format"] == 1):
                return cls.model_validate(content)
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        raise _damaged(path)


def _without_history(text: str) -> dict[str, Any] | None:
    """The values of a whole file that is laid out as `write` does it. Otherwise None."""
    before, found, rest = text.partition(f"{_HISTORY}\n")
    epochs, _, after = rest.partition("\n ]")
    if not found:
        return None
    content = json.loads(f"{before}{_HISTORY}]{after}")
    checksum, mark = content.pop("checksum", None), "\0"
    whole = canonical(content | {"history": mark}).replace(
        canonical(mark), "[" + epochs.replace("\n  ", "").lstrip() + "]"
    )
    return content if key_of_text(whole) == checksum else None


class StageRecord(Stored):
    files: dict[str, str] = {}
    """The SHA-256 of each file beside it that is part of the result."""

    def require_files(self, folder: Path) -> None:
        for name, digest in self.files.items():
            if not is_intact(folder / name, digest):
                raise _damaged(folder / name)


class CacheRecord(StageRecord):
    about: str = ""


def _damaged(path: Path) -> DamagedError:
    return DamagedError(f"{path} is damaged. Call the command that made it again, which will rebuild it.")


class Scores(BaseModel):
    """Percent of the unlabelled images. None where there is no such image."""

    all: float
    known: float | None
    novel: float | None


class ClassCount(BaseModel):
    """The number of classes that a run worked with."""

    value: int
    origin: str
    error: float | None
    """Its distance from the true count, in percent of that, if there is one."""


class EstimateRecord(StageRecord):
    count: int
    scores: dict[int, float]
    """Of every count that was tried, on the labelled images."""
    seconds: float


class PrimitivesRecord(CacheRecord):
    mask_peak: float
    losses: list[float]
    seconds: float


class TrainingRecord(StageRecord):
    identity: dict[str, Any]
    trained_parameters: int
    history: list[dict[str, Any]]
    diagnostics: dict[str, float]
    warnings: dict[str, str]
    timings: dict[str, float]
    libraries: dict[str, str]
    hardware: dict[str, Any]


class RunRecord(TrainingRecord):
    """Written last: a run is done exactly when its record exists."""

    hash: str
    training: str
    spec: dict[str, Any]
    fingerprints: dict[str, str]
    counts: dict[str, int | None]
    known_names: list[str] = []
    class_count: ClassCount
    scores: Scores | None
    """The field's standard accuracy, "v2". None where the unlabelled images have no true class."""
    metrics: dict[str, float | None]
    """The other measures, in percent."""


class DiscoveryRecord(Stored):
    """What `discover` last found in its folder."""

    run: str
    known_names: list[str]
    """Names are no part of a run's key, so these may be newer than those in its record."""


class AskedRun(BaseModel):
    hash: str
    label: str
    row: str
    """The key of its leaderboard row."""
    training: str


class PlanRecord(Stored):
    runs: list[AskedRun]
    plugins: dict[str, str] = {}
    """The digest of each plugin's code, by kind and name."""


class FailureRecord(Stored):
    cause: str
    log: str


def row_settings(identity: Mapping[str, Any], fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """What the runs of one leaderboard row share."""
    settings = {name: value for name, value in identity.items() if name != "seed"}
    return flatten(settings | {"fingerprint": fingerprints})
