"""The settings of a config that belong to no component, by section, for `gcdbench list` and the manual."""

from typing import get_args

from pydantic.fields import FieldInfo

from gcdbench.config.paths import SECTIONS
from gcdbench.config.search import Search
from gcdbench.config.selection import Select
from gcdbench.config.spec import RunSpec
from gcdbench.core.registry import KINDS
from gcdbench.core.settings import Settings

TOP = "config"
"""Stands for the settings of a run that are in no section."""


def section_settings() -> dict[str, dict[str, FieldInfo]]:
    """Returns the fields of each section by their whole dotted keys."""
    found: dict[str, dict[str, FieldInfo]] = {TOP: {}}
    models: dict[str, type[Settings]] = {}
    for name in (name for name in SECTIONS if name not in (*KINDS, "addons")):
        field = RunSpec.model_fields[name]
        types = (field.annotation, *get_args(field.annotation))
        if model := next(
            (each for each in types if isinstance(each, type) and issubclass(each, Settings)), None
        ):
            models[name] = model
        else:
            found[TOP][name] = field
    models |= {"select": Select, "search": Search}
    for name in models:
        found[name] = {f"{name}.{path}": field for path, field in models[name].leaves().items()}
    return found
