"""The errors that users see, and helpers that word their messages."""

import errno
import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches


class InputError(Exception):
    """Raised when a config, path or file is wrong. The message names the cause and the fix."""

    def naming(self, arguments: Mapping[str, str]) -> "InputError":
        """Returns the error with a command's arguments in place of the settings that they stand for.

        A message starts with the setting at fault and a colon. Its advice may name an option too.

        Args:
            arguments: What the user typed, by the setting or option that messages name.

        Returns:
            A new error.
        """
        pattern = r"^[\w.-]+(?=: )|(?<= )--[\w-]+"
        return InputError(re.sub(pattern, lambda name: arguments.get(name[0], name[0]), str(self)))


class DamagedError(InputError):
    """Raised when a stored file no longer matches its checksum."""


class DuplicateError(InputError):
    """Raised when two components of one kind have the same name."""

    def __init__(self, message: str, key: tuple[str, str] = ("", "")) -> None:
        super().__init__(message)
        self.key = key


class PluginWarning(UserWarning):
    """Warns that a plugin failed to load, or has changed since a stored run was made with it."""


class TrainingError(Exception):
    """Raised when training or another stage of a run cannot go on. The message says why."""


def explain_os_error(error: OSError) -> str:
    place = f" at {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"The disk is full{place}. Finished work is safe. Free some space, as `gcdbench cache prune` "
            "may, and call the command again."
        )
    return f"{error.strerror}{place}." if error.strerror else f"{type(error).__name__}: {error}."


def nearest(word: object, choices: Iterable[str]) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(str(word).lower(), by_lower_case, n=1, cutoff=0.5)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """Suggests the nearest choice, with a leading space, or returns an empty string if none is near."""
    return f" Did you mean {guess!r}?" if (guess := nearest(word, choices)) else ""


def suggest(word: object, choices: Iterable[str]) -> str:
    """Suggests the nearest choice, if one is near, and then lists all of them."""
    options = sorted(choices)
    return f"{did_you_mean(word, options)} Choices: {', '.join(options)}.".lstrip()


def first_few(items: Iterable[object], limit: int = 10) -> str:
    """Formats items as an indented list, which is cut off after `limit` of them."""
    lines = [f"  {item}" for item in items]
    if len(lines) > limit:
        lines[limit:] = [f"  and {len(lines) - limit} more"]
    return "\n".join(lines)
