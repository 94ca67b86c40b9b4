"""Shows one run's accuracy for each class and its confusion matrix, from the files beside its record."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from gcdbench.core.files import csv_text, printable
from gcdbench.report.figures import Plot, legend_below, panels, wrapped
from gcdbench.store.records import CLASSES, CONFUSION, RunRecord

_MOST_NAMED_CLASSES = 25


@dataclass(frozen=True)
class ClassResults:
    classes: pd.DataFrame
    confusion: pd.DataFrame

    @classmethod
    def read(cls, record: RunRecord, folder: Path) -> Self | None:
        """Returns None for a run without these files. Raises `DamagedError` if they have changed."""
        if CLASSES not in record.files:
            return None
        record.require_files(folder)
        names = {"class": lambda cell: printable(csv_text(cell))}
        classes = pd.read_csv(folder / CLASSES, converters=names | {"cluster": str}, na_filter=False)
        confusion = pd.read_csv(folder / CONFUSION, converters=names, na_filter=False)
        return cls(classes, confusion.set_index("class"))

    def plots(self) -> Iterator[Plot]:
        yield self._accuracies()
        yield self._confusion()

    def _accuracies(self) -> Plot:
        ordered = self.classes.sort_values("accuracy", ascending=False, kind="stable").reset_index()
        figure, ((ax,),) = panels(1, 1, 1.9 + 0.6 * self._has_few_classes)
        for subset, colour in (("known", "C0"), ("novel", "C1")):
            own = ordered[ordered["subset"] == subset]
            ax.bar(own.index, own["accuracy"], width=0.85, color=colour, label=subset if len(own) else None)
        ax.set(ylabel="accuracy (%)", ylim=(0, 100), xlabel="classes, from the best")
        if self._has_few_classes:
            ax.set_xticks(ordered.index, [_short(name) for name in ordered["class"]], rotation=90)
        legend_below(ax)
        caption = (
            f"Each class is scored with the one matching of the standard accuracy. {CLASSES} has the values."
        )
        return Plot("classes", "Accuracy of each class", caption, figure)

    def _confusion(self) -> Plot:
        # A class with no cluster goes last, so that the others' clusters lie on the diagonal.
        order = np.argsort((self.classes["cluster"] == "").to_numpy(), kind="stable")
        counts = self.confusion.iloc[order]
        figure, ((ax,),) = panels(1, 1, 2.8)
        shares = 100 * counts.to_numpy() / counts.to_numpy().sum(axis=1, keepdims=True)
        image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=100, aspect="auto", interpolation="nearest")
        figure.colorbar(image, label="share of the class (%)")
        ax.set(xlabel="cluster, in the order of the matching", ylabel="true class")
        if self._has_few_classes and counts.shape[1] <= _MOST_NAMED_CLASSES:
            ax.set_yticks(range(len(counts)), [_short(name) for name in counts.index])
            ax.set_xticks(range(counts.shape[1]), list(counts.columns), rotation=90)
        caption = (
            "The diagonal has each class with its matched cluster, the known classes first. Classes and "
            f"clusters that have no match come last. {CONFUSION} has the counts."
        )
        return Plot("confusion", "Confusion matrix", caption, figure)

    @property
    def _has_few_classes(self) -> bool:
        return len(self.classes) <= _MOST_NAMED_CLASSES


def _short(name: str) -> str:
    return wrapped(name if len(name) <= 16 else f"{name[:15]}…")
