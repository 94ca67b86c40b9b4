"""Refuses the sections of a config that a command would otherwise drop without a word."""

from gcdbench.config.grid import GridSpec
from gcdbench.core.errors import InputError


def refuse_sections(config: GridSpec, command: str, *sections: str) -> None:
    """Raises `InputError` if a config uses one of the sections that a command cannot honour.

    Args:
        config: The config, with its overrides.
        command: The command's name.
        *sections: Any of `search`, `select`, `baseline`, `continual` and `held_out`.
    """
    used = {
        "search": config.search is not None,
        "select": config.select,
        "baseline": config.baseline_conditions,
        "continual": any(spec.continual for spec in config.runs()),
        "held_out": any(spec.held_out for spec in config.runs()),
    }
    if refused := [section for section in sections if used[section]]:
        options = " ".join(f"--set {each}={'false' if each == 'held_out' else 'none'}" for each in refused)
        raise InputError(
            f"{', '.join(refused)}: `gcdbench grid` carries this out, and `gcdbench {command}` cannot. "
            f"Remove it, or switch it off with {options}."
        )
