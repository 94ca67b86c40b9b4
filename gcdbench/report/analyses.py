"""Draws the ConGCD paper's analyses of a network for one run, and for its baseline if it has one."""

import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from sklearn.preprocessing import normalize

from gcdbench.core.files import printable
from gcdbench.discovery.predictor import Predictor
from gcdbench.report.figures import COLUMN_WIDTH, Plot, legend_below, panels, wrapped
from gcdbench.report.probe import Array, Probe, Sample, probe

_MOST_POINTS = 2000
_PERPLEXITY = 30
_TITLE_HEIGHT = 0.18
"""In inches."""


def analyse(runs: Mapping[str, Path]) -> Iterator[Plot]:
    """`runs` has the folder of the run, and optionally that of its baseline, by their names."""
    predictors = {name: Predictor(path) for name, path in runs.items()}
    sample = Sample.of(next(iter(predictors.values())))
    probes = {name: probe(predictor, sample) for name, predictor in predictors.items()}
    own, pictures = next(iter(probes.values())), sample.pictures
    if own.received:
        caption = (
            "In the last block, dominant units receive each patch's strong activations, and contextual units "
            "its weak ones. Brighter means a larger norm, on each map's own scale. Compare Figure 3 of the "
            "ConGCD paper."
        )
        yield Plot("activations", "Dominant and weak activations", caption, _maps(pictures, own.received))
    yield _eigenvalues(probes)
    if own.masks is not None:
        yield _masks(pictures, own.masks)
    yield _tsne(probes, sample)
    if attention := {name: each.attention for name, each in probes.items() if each.attention is not None}:
        caption = (
            "The class token's attention in the last block, averaged over heads, on each map's own scale. "
            "Compare Figure 8 of the ConGCD paper."
        )
        yield Plot("attention", "Attention", caption, _maps(pictures, attention))


def _picture_grid(pictures: list[Array], names: list[str]) -> tuple[Figure, Any]:
    """Draws the pictures in a first row, and again in one row for each name. Returns the named rows' axes."""
    side = COLUMN_WIDTH / max(len(pictures), 4)
    height = side * (1 + len(names)) + _TITLE_HEIGHT * len(names)
    figure, axes = panels(1 + len(names), len(pictures), height)
    # An automatic layout would widen the first column to fit a long title. After "none", in place of None,
    # matplotlib would still ignore the margins below.
    figure.set_layout_engine(None)
    figure.subplots_adjust(0, 0, 1, 1, wspace=0.03, hspace=_TITLE_HEIGHT / side)
    for row, name in zip(axes, ["", *names], strict=True):
        for ax, picture in zip(row, pictures, strict=True):
            ax.imshow(picture, extent=(0, 1, 0, 1))
            ax.set_axis_off()
        row[0].set_title(textwrap.shorten(printable(name), 56, placeholder=" ..."), loc="left", pad=2)
    return figure, axes[1:]


def _maps(pictures: list[Array], maps: Mapping[str, Array]) -> Figure:
    figure, axes = _picture_grid(pictures, list(maps))
    for row, values in zip(axes, maps.values(), strict=True):
        for ax, own in zip(row, values, strict=True):
            ax.imshow(own, extent=(0, 1, 0, 1), cmap="inferno", alpha=0.7, interpolation="nearest")
    return figure


def _masks(pictures: list[Array], masks: Array) -> Plot:
    slots = min(masks.shape[-1], 16)
    figure, axes = panels(len(pictures), 2 + slots, 0.2 + COLUMN_WIDTH / (2 + slots) * len(pictures))
    figure.set_layout_engine("constrained", w_pad=0.005, h_pad=0.005, wspace=0, hspace=0)
    colours = matplotlib.colormaps["tab10" if masks.shape[-1] <= 10 else "tab20"]
    for row, picture, own in zip(axes, pictures, masks, strict=True):
        for ax in row:
            ax.imshow(picture, extent=(0, 1, 0, 1))
            ax.set_axis_off()
        row[1].imshow(
            colours(own.argmax(axis=-1) % colours.N), extent=(0, 1, 0, 1), alpha=0.65, interpolation="nearest"
        )
        for slot in range(slots):
            row[2 + slot].imshow(
                own[..., slot],
                extent=(0, 1, 0, 1),
                cmap="inferno",
                vmin=0,
                vmax=masks.max(),
                alpha=0.7,
                interpolation="nearest",
            )
    for place, title in enumerate(["", "all", *map(str, range(1, slots + 1))]):
        axes[0, place].set_title(title, color=colours(place - 2) if place > 1 else "black")
    caption = (
        "The second column colours each patch by its largest mask. The others show each mask, from "
        f"0 (dark) to {masks.max():.2f} (bright). Compare Figure 5 of the ConGCD paper."
    )
    return Plot("masks", "Primitive masks", caption, figure)


def _eigenvalues(probes: Mapping[str, Probe]) -> Plot:
    figure, ((ax,),) = panels(1, 1, 2)
    for name, each in probes.items():
        ax.plot(np.arange(1, len(each.eigenvalues) + 1), each.eigenvalues.cumsum(), label=wrapped(name))
    ax.axhline(0.99, color="grey", linewidth=0.8)
    ax.set(xlabel="eigenvalues, from the largest", ylabel="share of their sum")
    legend_below(ax)
    return Plot(
        "eigenvalues",
        "The spectrum of the features",
        "The rank is where a curve meets the line at 99%. Compare Figure 4 of the ConGCD paper.",
        figure,
    )


def _tsne(probes: Mapping[str, Probe], sample: Sample) -> Plot:
    visible, truth = sample.split.visible, sample.split.truth
    rows = np.arange(min(len(visible.labels), _MOST_POINTS))
    figure, (axes,) = panels(1, len(probes), 0.3 + COLUMN_WIDTH / len(probes))
    for ax, (name, each) in zip(axes, probes.items(), strict=True):
        tsne = TSNE(perplexity=min(_PERPLEXITY, (len(rows) - 1) / 3), random_state=0, init="random")
        points, classes = (
            tsne.fit_transform(normalize(each.features[rows])),
            (each.clusters if truth is None else truth)[rows],
        )
        novel = np.zeros(len(rows), dtype=bool) if truth is None else classes >= visible.num_known
        for marker, chosen in (("o", ~novel), ("^", novel)):
            ax.scatter(
                *points[chosen].T,
                c=matplotlib.colormaps["tab20"](classes[chosen] % 20),
                marker=marker,
                s=3,
                linewidths=0,
            )
        ax.set(title=wrapped(name, 26), xticks=[], yticks=[])
        ax.spines[:].set(visible=True, color="lightgrey")
    colouring = "cluster" if truth is None else "true class, with novel classes as triangles"
    caption = f"{len(rows):,} images, coloured by {colouring}. Colours repeat after 20."
    caption += " Compare Figure 6 of the ConGCD paper."
    return Plot("tsne", "t-SNE of the features", caption, figure)
