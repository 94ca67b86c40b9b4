"""The figures of the ConGCD paper that look inside one run, beside its baseline where it has one."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from sklearn.preprocessing import normalize

from gcdbench.discovery.predictor import Predictor
from gcdbench.report.figures import Plot, panels, wrapped
from gcdbench.report.probe import Array, Probe, Sample, probe

_MOST_POINTS = 2000
_PERPLEXITY = 30


def analyse(runs: Mapping[str, Path]) -> Iterator[Plot]:
    """By name: the run, and then perhaps its baseline."""
    predictors = {name: Predictor(path) for name, path in runs.items()}
    sample = Sample.of(next(iter(predictors.values())))
    probes = {name: probe(predictor, sample) for name, predictor in predictors.items()}
    own, pictures = next(iter(probes.values())), sample.pictures
    if own.received:
        caption = (
            "In the last block, the size of what each kind of unit gets of a patch: the dominant units its "
            "strong activations, and the contextual ones its weak. Brighter is more, on each map's own "
            "scale."
        )
        yield Plot(
            "activations", "Dominant and weak activations (Figure 3)", caption, _maps(pictures, own.received)
        )
    yield _eigenvalues(probes)
    if own.masks is not None:
        yield _masks(pictures, own.masks)
    yield _tsne(probes, sample)
    if attention := {name: each.attention for name, each in probes.items() if each.attention is not None}:
        caption = (
            "The class token's attention in the last block, averaged over the heads, on each map's own scale."
        )
        yield Plot("attention", "Attention (Figure 8)", caption, _maps(pictures, attention))


def _sheet(pictures: list[Array], names: list[str], side: float = 1.35) -> tuple[Figure, Any]:
    """The images in the first row, and under an overlay to come in each other."""
    figure, axes = panels(1 + len(names), len(pictures), 1.3 + side * len(pictures), side * (1 + len(names)))
    for row, name in zip(axes, ["", *names], strict=True):
        for ax, picture in zip(row, pictures, strict=True):
            ax.imshow(picture, extent=(0, 1, 0, 1))
            ax.set(xticks=[], yticks=[], frame_on=False)
        row[0].set_ylabel(wrapped(name, 26), rotation=0, ha="right", va="center")
    return figure, axes[1:]


def _maps(pictures: list[Array], maps: Mapping[str, Array]) -> Figure:
    figure, axes = _sheet(pictures, list(maps))
    for row, values in zip(axes, maps.values(), strict=True):
        for ax, own in zip(row, values, strict=True):
            ax.imshow(own, extent=(0, 1, 0, 1), cmap="inferno", alpha=0.7, interpolation="nearest")
    return figure


def _masks(pictures: list[Array], masks: Array) -> Plot:
    slots = min(masks.shape[-1], 16)
    figure, axes = panels(
        len(pictures), 2 + slots, min(12, 1.1 * (2 + slots)), 0.3 + min(1.1, 12 / (2 + slots)) * len(pictures)
    )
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
    for place, title in enumerate(["image", "largest", *map(str, range(1, slots + 1))]):
        axes[0, place].set_title(title, color=colours(place - 2) if place > 1 else "black")
    caption = (
        f"Each patch's largest mask, and then each primitive's, from 0 (dark) to {masks.max():.2f} (bright)."
    )
    return Plot("masks", "Primitive masks (Figure 5)", caption, figure)


def _eigenvalues(probes: Mapping[str, Probe]) -> Plot:
    figure, ((ax,),) = panels(1, 1, 5.5, 3)
    for name, each in probes.items():
        ax.plot(np.arange(1, len(each.eigenvalues) + 1), each.eigenvalues.cumsum(), label=wrapped(name))
    ax.axhline(0.99, color="grey", linewidth=0.8)
    ax.set(xlabel="eigenvalues, from the largest", ylabel="share of their sum")
    ax.legend(loc="lower right")
    return Plot(
        "eigenvalues",
        "The features' spectrum (Figure 4)",
        "The rank is where a curve meets the line at 99%.",
        figure,
    )


def _tsne(probes: Mapping[str, Probe], sample: Sample) -> Plot:
    visible, truth = sample.split.visible, sample.split.truth
    rows = np.arange(min(len(visible.labels), _MOST_POINTS))
    figure, (axes,) = panels(1, len(probes), 4.8 * len(probes), 4.8)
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
                s=12,
                linewidths=0,
            )
        ax.set(title=wrapped(name), xticks=[], yticks=[])
        ax.spines[:].set(visible=True, color="lightgrey")
    said = "cluster" if truth is None else "true class, with novel classes as triangles"
    caption = f"{len(rows):,} images, coloured by {said}. Colours repeat after 20."
    return Plot("tsne", "t-SNE of the features (Figure 6)", caption, figure)
