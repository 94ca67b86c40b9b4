"""`gcdbench check` for a test suite."""

from collections.abc import Iterable

from gcdbench.api.components import check
from gcdbench.core.plugins.loading import Plugins

__all__ = ["assert_contract"]


def assert_contract(
    name: str, *, kind: str | None = None, plugins: Plugins = (), overrides: Iterable[str] = ()
) -> None:
    """Raise `AssertionError`, with what to change, if the component fails any check."""
    __tracebackhide__ = True
    results = check(name, kind=kind, plugins=plugins, overrides=overrides)
    if failed := [result for result in results if result.state == "failed"]:
        raise AssertionError(
            "\n".join(f"{each.kind} {name}, {each.check}: {each.message}" for each in failed)
        )
