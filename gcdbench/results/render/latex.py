"""A leaderboard in the papers' layout: a row a method, and All, Known and Novel for each dataset."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gcdbench.core.settings import short_name, telling_apart
from gcdbench.results.leaderboard import Leaderboard
from gcdbench.results.published import published_for
from gcdbench.results.rows import Row
from gcdbench.store.records import SUBSETS

_NAMES = {
    "frozen": "Frozen",
    "gcd": "GCD",
    "simgcd": "SimGCD",
    "legogcd": "LegoGCD",
    "sptnet": "SPTNet",
    "selex": "SelEx",
    "cms": "CMS",
    "moe": "MoE",
    "consensus": "ConGCD",
    "consensus-no-dominant": "ConGCD w/o dominant units",
    "consensus-no-contextual": "ConGCD w/o contextual units",
    "consensus-no-scheduler": "ConGCD w/o scheduler",
    "cub": "CUB",
    "cars": "Stanford Cars",
    "aircraft": "FGVC-Aircraft",
    "herbarium19": "Herbarium19",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "imagenet100": "ImageNet-100",
}
_ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)
_BLOCK = {
    "backbone.name": "{}",
    "backbone.model": "{}",
    "backbone.image_size": "{} px",
    "training.views": "views {}",
    "num_classes": "class count {}",
    "estimator.name": "by {}",
}


class _Name(NamedTuple):
    """Of a line, which has a row of the leaderboard for each dataset."""

    method: str
    settings: str
    is_variant: bool
    ffn: str


def as_latex(board: Leaderboard, *, published: bool) -> str:
    datasets, names = _dataset_names(board.rows), _line_names(board.rows, board.runs.outdated)
    groups = list(dict.fromkeys(datasets.values()))
    blocks: defaultdict[str, defaultdict[_Name, dict[str, Row]]] = defaultdict(lambda: defaultdict(dict))
    for row in board.rows:
        blocks[_block_name(row)][names[row]][datasets[row]] = row
    headings = [*groups, *(["Average"] if len(groups) > 1 else [])]
    width = 1 + len(SUBSETS) * len(headings)

    lines = [
        r"% Needs \usepackage{booktabs}. Means and sample deviations. Bold is the best of its block.",
        rf"\begin{{tabular}}{{l{'c' * (width - 1)}}}",
        r"\toprule",
        _line("", *(rf"\multicolumn{{3}}{{c}}{{{_escaped(heading)}}}" for heading in headings)),
        "".join(rf"\cmidrule(lr){{{first}-{first + 2}}}" for first in range(2, width, 3)),
        _line("Method", *(subset.title() for _ in headings for subset in SUBSETS)),
    ]
    for title, block in blocks.items():
        lines += [r"\midrule", _across(width, title), *_measured(block, groups, board.runs.outdated)]
    if published:
        lines += _published(board.rows, datasets, groups, width)
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _measured(
    block: Mapping[_Name, Mapping[str, Row]], groups: Sequence[str], outdated: set[str]
) -> Iterator[str]:
    scores = {name: _scores(rows, groups) for name, rows in sorted(block.items())}
    ranked = [
        name for name in scores if not any(row.records[0].hash in outdated for row in block[name].values())
    ]
    rivals = [
        [each[0] for each in column if each]
        for column in zip(*(scores[name] for name in ranked), strict=True)
    ]
    above = None
    for name, own in scores.items():
        cells = [
            _cell(
                each,
                bold=bool(
                    each and name in ranked and len(rivals[place]) > 1 and each[0] == max(rivals[place])
                ),
            )
            for place, each in enumerate(own)
        ]
        method = _escaped(" ".join(filter(None, [name.method, name.settings])))
        start = r"\quad" if above == name[:2] else method
        yield _line(f"{start} + {_escaped(name.ffn)}" if name.is_variant else method, *cells)
        above = above if name.is_variant else name[:2]


def _scores(rows: Mapping[str, Row], groups: Sequence[str]) -> list[tuple[float, float | None] | None]:
    """Each mean with its deviation. There is an average only over all the datasets."""
    found = [
        list(rows[group].scores(subset).values()) if group in rows else []
        for group in groups
        for subset in SUBSETS
    ]
    scores = [
        (round(statistics.fmean(each), 1), statistics.stdev(each) if len(each) > 1 else None)
        if each
        else None
        for each in found
    ]
    for across in (found[first :: len(SUBSETS)] for first in range(len(SUBSETS)) if len(groups) > 1):
        scores.append(
            (round(statistics.fmean(map(statistics.fmean, across)), 1), None) if all(across) else None
        )
    return scores


def _cell(score: tuple[float, float | None] | None, *, bold: bool) -> str:
    if score is None:
        return "--"
    mean = rf"\textbf{{{score[0]:.1f}}}" if bold else f"{score[0]:.1f}"
    return mean if score[1] is None else rf"{mean}{{\scriptsize$\pm${score[1]:.1f}}}"


def _published(
    rows: Sequence[Row], datasets: Mapping[Row, str], groups: Sequence[str], width: int
) -> list[str]:
    """A line for each published score, with the gap of the best row that it stands beside."""
    lines, notes, seen = [], dict[str, int](), set()
    for row in rows:
        for each in published_for(row):
            name = " + ".join(_name(row.settings[f"{kind}.name"]) for kind in ("method", "ffn")).removesuffix(
                " + standard"
            )
            if (key := (name, datasets[row], each.backbone, each.source)) in seen:
                continue
            seen.add(key)
            mark = notes.setdefault("; ".join(filter(None, [each.source, each.note])), len(notes) + 1)
            cells, first = [""] * (width - 1), len(SUBSETS) * groups.index(datasets[row])
            cells[first : first + len(SUBSETS)] = (f"{each.scores[subset]:.1f}" for subset in SUBSETS)
            cells[first] += "" if each.gap is None else rf" {{\scriptsize(${each.gap:+.1f}$)}}"
            lines.append(_line(f"{_escaped(name)}, {_escaped(each.backbone)}$^{{{mark}}}$", *cells))
    if not lines:
        return []
    title = _across(width, "Published, not ranked (measured less published)")
    below = [
        rf"\multicolumn{{{width}}}{{p{{.9\linewidth}}}}{{\scriptsize $^{{{mark}}}${_escaped(note)}}} \\"
        for note, mark in notes.items()
    ]
    return [r"\midrule", title, *lines, r"\midrule", *below]


def _dataset_names(rows: Sequence[Row]) -> dict[Row, str]:
    """Each copy or split of a dataset has its own columns."""
    splits: defaultdict[str, dict[tuple[str, str], int]] = defaultdict(dict)
    numbers = {}
    for row in rows:
        own = splits[row.settings["dataset.name"]]
        numbers[row] = own.setdefault(
            (row.settings["fingerprint.data"], row.settings["fingerprint.split"]), len(own) + 1
        )
    return {
        row: _name(name := row.settings["dataset.name"])
        + (f", split {number}" if len(splits[name]) > 1 else "")
        + (" (non-reference)" if "non-reference" in row.records[0].warnings else "")
        for row, number in numbers.items()
    }


def _block_name(row: Row) -> str:
    words = [
        form.format(row.settings[path])
        for path, form in _BLOCK.items()
        if row.settings.get(path, "given") != "given"
    ]
    return ", ".join(words)


def _line_names(rows: Sequence[Row], outdated: set[str]) -> dict[Row, _Name]:
    """From what tells rows apart within a protocol: a recipe's values differ from one dataset to the next."""

    def own(row: Row) -> dict[str, Any]:
        kept = {
            path: value
            for path, value in row.settings.items()
            if path not in row.tuned and not path.startswith("selection.")
        }
        return kept | {"select": "validation" if row.tuned else "none"}

    rivals: defaultdict[Any, list[dict[str, Any]]] = defaultdict(list)
    for row in rows:
        rivals[row.protocol[:4], _block_name(row)].append(own(row))
    telling = sorted({path for group in rivals.values() for path in telling_apart(group)} - {"ffn.name"})

    names: dict[Row, _Name] = {}
    taken: set[Any] = set()
    for row in rows:
        settings, ffn = own(row), row.settings["ffn.name"]
        of_ffn, others = (
            ", ".join(
                f"{short_name(path)}={settings[path]}"
                for path in telling
                if path in settings and path.startswith("ffn.") == inside
            )
            for inside in (True, False)
        )
        others += " (old code)" if row.records[0].hash in outdated else ""
        name = _Name(
            _name(row.settings["method.name"]),
            others.strip(),
            ffn != "standard",
            f"{_name(ffn)} {of_ffn}".strip(),
        )
        place = row.protocol[:4], _block_name(row)
        # Two selections may differ in nothing but their candidates.
        names[row] = (
            name._replace(settings=f"{name.settings} {row.key[:6]}") if (place, name) in taken else name
        )
        taken.add((place, name))
    return names


def _name(name: str) -> str:
    return _NAMES.get(name, name)


def _escaped(text: str) -> str:
    return " ".join(text.split()).translate(_ESCAPES).replace("--", "-{}-")


def _line(*cells: str) -> str:
    return " & ".join(cells) + r" \\"


def _across(width: int, text: str) -> str:
    return rf"\multicolumn{{{width}}}{{l}}{{\emph{{{_escaped(text)}}}}} \\"
