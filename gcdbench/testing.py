"""Runs `gcdbench check` from a test suite."""

from collections.abc import Iterable

from gcdbench.api.components import check
from gcdbench.core.plugins.loading import Plugins

__all__ = ["assert_contract"]


def assert_contract(
    name: str, *, kind: str | None = None, plugins: Plugins = (), overrides: Iterable[str] = ()
) -> None:
    """Asserts that a component passes every check of `gcdbench check`.

    Args:
        name: The component's name.
        kind: The component's kind, if several kinds have a component of that name.
        plugins: Python files or modules to load first.
        overrides: `KEY=VALUE` texts. A key without a section is one of the component's own parameters.

    Raises:
        AssertionError: If a check fails. The message says what to change.

    Examples:
        >>> from gcdbench.testing import assert_contract
        >>> assert_contract("crop", overrides=["flip=false"])
    """
    __tracebackhide__ = True
    results = check(name, kind=kind, plugins=plugins, overrides=overrides)
    if failed := [result for result in results if result.state == "failed"]:
        raise AssertionError(
            "\n".join(f"{each.kind} {name}, {each.check}: {each.message}" for each in failed)
        )
