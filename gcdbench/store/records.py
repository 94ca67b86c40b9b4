"""The JSON files of an output folder, and the version of their format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from gcdbench.core.errors import DamagedError, InputError
from gcdbench.core.files import write_text
from gcdbench.core.keys import canonical, key_of, key_of_text
from gcdbench.core.settings import flatten
from gcdbench.store import migrate
from gcdbench.store.integrity import is_intact

FORMAT = 3
"""The format that is written. `migrate` reads the earlier ones."""
SUBSETS = ("all", "known", "novel")
ASSIGNMENTS, CLASSES, CONFUSION = "assignments.csv", "classes.csv", "confusion.csv"
"""The files beside a run's record."""
_HISTORY = '\n "history": ['


@dataclass(frozen=True)
class OutputFolder:
    """Knows where each file of an output folder is."""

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
        """Holds the validation runs of `select`, which must never be ranked with the others."""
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

    def failures(self) -> list[Path]:
        return sorted(self.root.glob("failures/*.json"))

    def search(self, key: str) -> Path:
        return self.root / "searches" / f"{key}.json"

    def searches(self) -> list[Path]:
        return sorted(self.root.glob("searches/*.json"))

    def estimate(self, key: str) -> Path:
        return self.root / "estimates" / f"{key}.json"

    def record(self, run_hash: str) -> Path:
        return self.root / "runs" / run_hash / "record.json"

    def records(self) -> list[Path]:
        return sorted(self.root.glob("runs/*/record.json"), key=str)

    def stored_results(self) -> list[Path]:
        """The folders that tables and reports are made from."""
        return [
            root / name
            for root in (self.root, self.validation.root)
            for name in ("runs", "trainings", "plans", "searches")
        ]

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
    """A JSON file with its format's version and a checksum of its values. Reformatting it does no harm."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    format: int = FORMAT
    """The version of the file's format."""

    def write(self, path: Path) -> None:
        """Writes the file atomically, with its checksum.

        Args:
            path: The file to write.
        """
        content = json.loads(self.model_dump_json())
        content["checksum"] = key_of(content)
        # Each epoch is written exactly as it is hashed, so `read` can verify a history without parsing it.
        # That makes a leaderboard of long runs about six times faster.
        epochs = ",\n".join(f"  {canonical(entry)}" for entry in content.get("history", ()))
        text = json.dumps(content | ({"history": []} if epochs else {}), indent=1, ensure_ascii=False)
        write_text(
            path, (text.replace(f"{_HISTORY}]", f"{_HISTORY}\n{epochs}\n ]") if epochs else text) + "\n"
        )

    @classmethod
    def read(cls, path: Path, *, history: bool = True) -> Self:
        """Reads a file and verifies its checksum.

        Args:
            path: The file to read.
            history: If false, a record's `history` may be left empty, which is several times faster.

        Returns:
            The file's values.

        Raises:
            InputError: If the file is damaged, or has a newer format.
        """
        try:
            stored = path.read_bytes()
            content = None if history else _without_history(stored.decode())
            intact, content = content is not None, content or json.loads(stored)
            require_known_format(path, content["format"], FORMAT)
            checksum = content.pop("checksum", None)
            if (
                intact
                or checksum == key_of(content)
                or (checksum is None and migrate.lacks_checksum(content))
            ):
                is_old = content["format"] < FORMAT
                return cls.model_validate(
                    migrate.upgrade(content) | {"format": FORMAT} if is_old else content
                )
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        raise _damaged(path)


def _without_history(text: str) -> dict[str, Any] | None:
    """Parses all but the history. Returns None unless the file is intact and laid out as `write` does it."""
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
    """The file that marks a stage as done."""

    files: dict[str, str] = {}
    """The SHA-256 of each file beside it that is part of the result."""
    made_from: str = ""
    """The SHA-256 of the training's outputs that the result was computed from, if any."""

    def require_files(self, folder: Path) -> None:
        """Raises `DamagedError` if one of the result's files is missing or has changed.

        Args:
            folder: The folder that holds the record.
        """
        for name, digest in self.files.items():
            if not is_intact(folder / name, digest):
                raise _damaged(folder / name)


class CacheRecord(StageRecord):
    """The record of a stage that is stored in the cache and shared between runs."""

    about: str = ""
    seconds: float = 0
    """The time that it took to make. Each run that uses the stage copies this into its `timings`."""


def _damaged(path: Path) -> DamagedError:
    return DamagedError(f"{path} is damaged. Call the command that made it again, which will rebuild it.")


class Scores(BaseModel):
    """Accuracies in percent.

    Attributes:
        all: The accuracy on all scored images.
        known: The accuracy on the images of known classes, or None if there are none.
        novel: The accuracy on the images of novel classes, or None if there are none.
    """

    all: float
    known: float | None
    novel: float | None


class StageResult(BaseModel):
    """One stage of a continual run. Its accuracies are in percent, under one matching of its test images.

    Attributes:
        all: The accuracy on all classes so far.
        old: The accuracy on the classes of earlier stages. None in stage 0.
        new: The accuracy on the classes that arrived in this stage. None in stage 0.
        initial: The accuracy on the classes of stage 0.
        initial_unmatched: The same without a matching, which would hide that a class has moved to another
            output. None for an evaluator whose clusters do not stand for the known classes.
        classes: The number of classes so far.
        images: The number of the stage's training images.
        test_images: The number of scored images.
        training: The key of the stage's training.
    """

    all: float
    old: float | None
    new: float | None
    initial: float
    initial_unmatched: float | None
    classes: int
    images: int
    test_images: int
    training: str


class ClassCount(BaseModel):
    """The number of classes that a run worked with."""

    value: int
    origin: str
    error: float | None
    """Its distance from the true count, in percent of that count. None if the true count is unknown."""


class EstimateRecord(StageRecord):
    """An estimate of the number of classes."""

    count: int
    scores: dict[int, float]
    """The estimator's score for every count that it tried."""
    seconds: float


class TrainingRecord(StageRecord):
    """A finished training. Runs that differ only in their evaluator share one."""

    identity: dict[str, Any]
    code: dict[str, str] = {}
    trained_parameters: int
    inherited: dict[str, bool] = {}
    history: list[dict[str, Any]]
    diagnostics: dict[str, float]
    warnings: dict[str, str]
    timings: dict[str, float]
    libraries: dict[str, str]
    hardware: dict[str, Any]
    peak_memory: dict[str, int] = {}


class RunRecord(TrainingRecord):
    """The result of one run, as stored in `runs/HASH/record.json`. A run is done once this file exists.

    Attributes:
        hash: The key of the run.
        training: The key of its training.
        spec: Every setting, with the defaults resolved. Its `given` lists those that the user gave.
        identity: The settings and component versions that the result depends on.
        code: The digest of each module that computed the run, by name, and of each plugin, by `KIND NAME`.
        fingerprints: Hashes of the images, the split and the pretrained weights.
        counts: The numbers of labelled and unlabelled images, of known and of all classes, and of groups.
        known_names: The names of the known classes.
        names: A hash of the image and class names that the run's CSV files were written with.
        extends: The registered methods that the run's method is a subclass of, the nearest first.
        imported: For a run that `gcdbench score` made, the name and SHA-256 of the file that it scored.
        bit_depth: The depth at which 16-bit images were read, or None if the run had none.
        class_count: The number of classes that the run used, and where that number came from.
        scores: The standard ("v2") accuracies, or None if the unlabelled images have no true class.
        stages: The stages of a continual run, from stage 0. Its `scores` are the means of All, Old (as
            `known`) and New (as `novel`) over the later stages.
        metrics: The other measures, in percent. A group's accuracies are named `group/NAME/all` and so on.
        history: The learning rate and the mean of each loss term, for each epoch.
        diagnostics: Measures that need no labels, such as the entropy of the features.
        warnings: A message for each warning's name.
        trained_parameters: The number of weights that were trained.
        inherited: For a run with a parent, whether it took each part of the parent's weights.
        timings: The seconds of training, evaluation, any parent's training and each kind of shared stage.
        peak_memory: The most bytes that the run held, under `main` and `gpu`.
        libraries: The versions of Python and of the main libraries.
        hardware: The processor, the GPU and the number of threads.
    """

    hash: str
    training: str
    spec: dict[str, Any]
    fingerprints: dict[str, str]
    counts: dict[str, int | None]
    known_names: list[str] = []
    names: str = ""
    extends: list[str] = []
    imported: dict[str, str] = {}
    bit_depth: int | None = None
    class_count: ClassCount
    scores: Scores | None
    stages: list[StageResult] = []
    metrics: dict[str, float | None]


class DiscoveryRecord(Stored):
    """Points to the run that `discover` made last in its folder."""

    run: str
    known_names: list[str]
    """Class names are not part of a run's key, so these may be newer than those in the run's record."""


class AskedRun(BaseModel):
    """A run that a config asked for."""

    hash: str
    label: str
    row: str
    """Its entry in the plan's `rows`."""
    training: str
    stages: list[str] = []
    """The training of each stage of a continual run."""
    kept: bool = False
    """Whether a finished run of other code was taken as done. `hash` is then that run's."""


class AskedRow(BaseModel):
    """What a leaderboard needs to show a row that has no finished run. The fields are as in a record."""

    identity: dict[str, Any]
    fingerprints: dict[str, str]
    spec: dict[str, Any]
    code: dict[str, str] = {}


class QuotedScore(BaseModel):
    """One line of a list of published scores."""

    model_config = ConfigDict(frozen=True)
    method: str
    ffn: str = "standard"
    addons: str = ""
    backbone: str = ""
    dataset: str = ""
    all: float | None
    known: float | None
    novel: float | None
    source: str
    leak: str = ""
    note: str = ""
    cite: str = ""


class TableLayout(BaseModel):
    """A config's `table`, and each of its `published` files with the scores that it held."""

    rows: list[tuple[str, list[str]]] = []
    datasets: list[tuple[str, list[str]]] = []
    sources: list[str] = []
    published: list[tuple[str, list[QuotedScore]]] = []


class PlanRecord(Stored):
    """The runs that one config asked of an output folder."""

    runs: list[AskedRun]
    rows: dict[str, AskedRow] = {}
    baseline: list[str] = []
    """The config's `baseline`, as `KEY=VALUE` conditions."""
    layout: TableLayout | None = None
    order: int = 0
    """Grows from each plan to the next. It is the time in microseconds, unless the clock was set back."""


class SearchTrial(BaseModel):
    """One sample of a search."""

    values: dict[str, Any]
    state: Literal["running", "done", "stopped", "failed"]
    curve: list[tuple[float, float]] = []
    """Its validation scores, each after the ninths of its epochs that it had trained by then."""
    cause: str = ""
    """Why it failed."""

    @property
    def has_ended(self) -> bool:
        """Whether it is final. A failed or interrupted trial is tried again by the next call."""
        return self.state in ("done", "stopped")

    @property
    def settings(self) -> str:
        return " ".join(f"{path}={value}" for path, value in self.values.items())


class SearchRecord(Stored):
    """The trials of one row's search so far."""

    label: str
    space: dict[str, str]
    """The distribution of each searched setting."""
    trials: list[SearchTrial]
    settings: str
    """A hash of all that its scores depend on apart from the code."""


class FailureRecord(Stored):
    """Why a run failed."""

    cause: str
    log: str


def row_settings(identity: Mapping[str, Any], fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """The dotted settings and fingerprints that the runs of one leaderboard row share."""
    settings = {name: value for name, value in identity.items() if name != "seed"}
    return flatten(settings | {"fingerprint": fingerprints})
