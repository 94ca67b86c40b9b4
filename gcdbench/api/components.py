"""Functions that list components, write new ones from templates, and check them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gcdbench.core import registry
from gcdbench.core.files import absolute, output_file, write_text
from gcdbench.core.plugins.loading import Plugins, load_plugins

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

    from gcdbench.checks.contract import CheckResult


@dataclass(frozen=True)
class ComponentInfo:
    """A registered component, as `gcdbench list` shows it.

    Attributes:
        kind: The kind of component, such as `method`.
        name: The name that configs use.
        description: The first line of the class's docstring.
        citation: The paper that it comes from, or an empty string.
        parameters: The default and the description of each parameter, by its dotted name. The default of
            a required parameter is `...`.
    """

    kind: str
    name: str
    description: str
    citation: str
    parameters: Mapping[str, tuple[Any, str]]


def list_components(kind: str | None = None, *, plugins: Plugins = ()) -> list[ComponentInfo]:
    """Lists the registered components with their parameters.

    Args:
        kind: One kind, such as `ffn` or `addon`. By default, all kinds.
        plugins: Python files or modules to load first.

    Returns:
        The components, ordered by kind and then by name.

    Examples:
        >>> import gcdbench
        >>> [component.name for component in gcdbench.list_components("estimator")]
        ['cms', 'gcd', 'silhouette']
    """
    load_plugins(plugins)
    found = []
    for each in registry.ALL_KINDS if kind is None else [registry.kind_named(kind)]:
        for name in registry.names(each):
            component = registry.get(each, name)
            parameters = _described(component.Params.leaves())
            found.append(ComponentInfo(each, name, component.description(), component.citation, parameters))
    return found


def list_settings() -> dict[str, Mapping[str, tuple[Any, str]]]:
    """Lists the settings that belong to no component. A method's recipe can change their defaults.

    Returns:
        For each section, such as `training`, the default and the description of each dotted key. The
        settings of a run that are in no section are under `config`.

    Examples:
        >>> import gcdbench
        >>> gcdbench.list_settings()["training"]["training.batch_size"][0]
        128
    """
    from gcdbench.config.described import section_settings

    return {section: _described(fields) for section, fields in section_settings().items()}


def _described(fields: Mapping[str, "FieldInfo"]) -> dict[str, tuple[Any, str]]:
    return {
        path: (
            ... if field.is_required() else field.get_default(call_default_factory=True),
            field.description or "",
        )
        for path, field in fields.items()
        if path != "name"
    }


def new_component(kind: str, name: str, folder: str | Path = ".") -> tuple[Path, Path]:
    """Writes a small working component, and a config that compares it with a baseline.

    Args:
        kind: The kind of component, such as `method` or `addon`.
        name: The name that configs will use. It also names the two files.
        folder: Where to write them. An existing file is never overwritten.

    Returns:
        The paths of `NAME.py` and `NAME.yaml`.

    Examples:
        >>> import gcdbench
        >>> [path.name for path in gcdbench.new_component("method", "my-idea")]
        ['my-idea.py', 'my-idea.yaml']
    """
    from gcdbench.checks.scaffold import write_component

    return write_component(registry.kind_named(kind), name, absolute(folder))


def check(
    name: str, *, kind: str | None = None, plugins: Plugins = (), overrides: Iterable[str] = ()
) -> list["CheckResult"]:
    """Checks that a component fits the harness, on tiny made-up data and with no download.

    The checks compare results exactly, so they run on the CPU. If there is a GPU, one more runs on it.

    Args:
        name: The component's name. If several kinds have a component of that name, all are checked.
        kind: Checks only the component of this kind.
        plugins: Python files or modules to load first.
        overrides: `KEY=VALUE` texts. A key without a section, such as `rank=4`, is the component's own.

    Returns:
        The result of each check. A failed check raises nothing.

    Examples:
        >>> import gcdbench
        >>> [(result.check, result.state) for result in gcdbench.check("crop")]
        [('shapes', 'passed'), ('repeatability', 'passed')]
    """
    load_plugins(plugins)
    from gcdbench.checks.running import check_named

    return check_named(name, kind, overrides)


def config_schema(*, plugins: Plugins = (), out: str | Path | None = None) -> dict[str, Any]:
    """Builds the JSON Schema of a config, with which an editor can complete and check YAML.

    Args:
        plugins: Python files or modules whose components the schema should include.
        out: A `.json` file to write it to. A file that holds anything but an earlier schema is refused.

    Returns:
        The schema.
    """
    file = None if out is None else output_file(out, "gcdbench.schema.json")
    from gcdbench.config.schema import make_schema, require_replaceable

    if file:
        require_replaceable(file)
    load_plugins(plugins)
    schema = make_schema()
    if file:
        write_text(file, json.dumps(schema, indent=1, ensure_ascii=False) + "\n")
    return schema
