"""What an output folder stores, and the version of that format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from gcdbench.errors import InputError
from gcdbench.files import write_text

FORMAT = 1
SUBSETS = ("all", "known", "novel")


@dataclass(frozen=True)
class OutputFolder:
    root: Path

    @property
    def leaderboard(self) -> Path:
        return self.root / "leaderboard.csv"

    @property
    def discovery(self) -> Path:
        return self.root / "discovery.json"

    def training(self, key: str) -> Path:
        return self.root / "trainings" / key

    def estimate(self, key: str) -> Path:
        return self.root / "estimates" / f"{key}.json"

    def record(self, run_hash: str) -> Path:
        return self.root / "runs" / run_hash / "record.json"

    def records(self) -> list[Path]:
        return sorted(self.root.glob("runs/*/record.json"))

    def log(self, name: str) -> Path:
        return self.root / "logs" / f"{name}.log"


class Stored(BaseModel):
    """A JSON file that carries its format's version."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    format: int = FORMAT

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            if content["format"] > FORMAT:
                raise InputError(
                    f"{path} has format {content['format']}, and this gcdbench reads up to {FORMAT}. "
                    "Upgrade gcdbench."
                )
            return cls.model_validate(content)
        except (ValidationError, ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Delete it, and the next grid will make it again.") from None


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


class EstimateRecord(Stored):
    count: int
    scores: dict[int, float]
    """Of every count that was tried, on the labelled images."""
    seconds: float


class PrimitivesRecord(Stored):
    mask_peak: float
    losses: list[float]
    seconds: float


class TrainingRecord(Stored):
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
