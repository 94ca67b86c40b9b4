"""The errors that users see, and the wording they share."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """A config, path or file is wrong. The message names the cause and the fix."""


class DamagedError(InputError):
    """A stored file is not what was written."""


class DuplicateError(InputError):
    """Two components of one kind have the same name."""

    def __init__(self, message: str, key: tuple[str, str] = ("", "")) -> None:
        super().__init__(message)
        self.key = key


class PluginWarning(UserWarning):
    """A plugin failed to load, or is not what a run was made with."""


class TrainingError(Exception):
    """A stage cannot go on, for a reason that its message explains."""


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
    """To follow a sentence, where the choices are too many to list. Empty if none is near."""
    return f" Did you mean {guess!r}?" if (guess := nearest(word, choices)) else ""


def suggest(word: object, choices: Iterable[str]) -> str:
    """The nearest choice, if one is near, and then all of them."""
    options = sorted(choices)
    return f"{did_you_mean(word, options)} Choices: {', '.join(options)}.".lstrip()


def first_few(items: Iterable[object], limit: int = 10) -> str:
    """An indented list that stays short."""
    lines = [f"  {item}" for item in items]
    if len(lines) > limit:
        lines[limit:] = [f"  and {len(lines) - limit} more"]
    return "\n".join(lines)
