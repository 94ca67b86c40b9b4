"""Draws the categories on one self-contained HTML page."""

import base64
import io
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd
from PIL import ImageOps

from gcdbench.data.images import Picture
from gcdbench.discovery.findings import Findings

_SIDE = 112
_LABELLED, _SUREST, _LEAST_SURE = 3, 10, 4


def render_gallery(findings: Findings, table: pd.DataFrame, title: str) -> str:
    """Returns the page. `table` has the assignments' columns, and also `picture` and `labelled`."""
    categories = [_category(str(name), rows) for name, rows in table.groupby("category")]
    categories.sort(key=lambda each: (not each["novel"], each["novel"] and len(each["name"]), each["name"]))
    shown = [row.picture for each in categories for rows in each["groups"].values() for row in rows]
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor() as pool:
        thumbnails = dict(zip(shown, pool.map(_thumbnail, shown), strict=True))
    template = files("gcdbench.discovery").joinpath("gallery.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        title=title,
        categories=categories,
        thumbnails=thumbnails,
        record=findings.record,
        left_out=findings.left_out,
        side=_SIDE,
    )


def _category(name: str, rows: pd.DataFrame) -> Mapping[str, Any]:
    labelled = rows[rows["labelled"]]
    assigned = rows[~rows["labelled"]].sort_values("confidence", ascending=False, kind="stable")
    groups = {
        "Labelled": labelled.head(_LABELLED),
        "Surest": assigned.head(_SUREST),
        "Least sure": assigned.iloc[_SUREST:].tail(_LEAST_SURE),
    }
    return {
        "name": name,
        "novel": bool(rows["novel"].iloc[0]),
        "labelled": len(labelled),
        "assigned": len(assigned),
        "groups": {heading: list(group.itertuples()) for heading, group in groups.items() if len(group)},
    }


def _thumbnail(picture: Picture) -> str:
    image, file = ImageOps.fit(picture.open(_SIDE // 2), (_SIDE, _SIDE)), io.BytesIO()
    image.save(file, "JPEG", quality=75, comment=b"")
    return base64.b64encode(file.getvalue()).decode()
