"""Reports a plugin's errors with the file and line of the user's code that caused them."""

import sys
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from gcdbench.core.errors import DuplicateError, InputError, PluginWarning, first_few
from gcdbench.core.plugins.modules import is_local, may_be_a_plugin, package_of
from gcdbench.core.plugins.state import state


@contextmanager
def importing(label: str, module: str) -> Iterator[None]:
    """Wraps a plugin's import. A failure is only a warning until a run needs that plugin."""
    state.broken.pop(label, None)
    try:
        yield
    except (Exception, SystemExit) as error:
        forget_unloaded()
        if isinstance(error, DuplicateError):
            raise
        state.broken[label] = f"{_users_line(error, [package_of(module)]) or label}: {_message(error)}"
        warnings.warn(f"a plugin failed to load. {state.broken[label]}", PluginWarning, stacklevel=1)


def forget_unloaded() -> None:
    """Removes the components of modules that failed to import, or that were unloaded."""
    state.plugins = {key: plugin for key, plugin in state.plugins.items() if plugin.module in sys.modules}


def breakage() -> str:
    """Lists the plugins that failed to load, to follow a message about an unknown name."""
    failures = first_few(state.broken.values())
    return failures and f"\nIt may be in a plugin that failed to load:\n{failures}"


def blame(error: BaseException) -> str:
    """Describes an error, with the file and line of the plugin that it came from, if any."""
    place = _users_line(error, {package_of(plugin.module) for plugin in state.plugins.values()})
    return f"{_message(error)} It came from {place}." if place else _message(error)


def _message(error: BaseException) -> str:
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    return text if isinstance(error, InputError) else f"{type(error).__name__}: {text.rstrip('.')}."


def _users_line(error: BaseException, packages: Collection[str]) -> str:
    """Returns the last file and line of the user's code that an error passed through, or an empty string."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}"
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package, path = package_of(frame.f_globals.get("__name__", "")), frame.f_code.co_filename
        if (package == "__main__" or may_be_a_plugin(package)) and (package in packages or is_local(path)):
            place = f"{path}, line {line}"
    return place
