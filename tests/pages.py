"""Follows a page of the manual as its reader would: saves its files, and calls its commands."""

import re
import shlex
from pathlib import Path

import gcdbench
from support import ROOT, code_blocks

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def save_files(page):
    """Saves each config and plugin under the file name that the paragraph before it gives.

    Returns:
        The configs' paths. A config without a name gets a number.
    """
    text, configs = (ROOT / page).read_text(encoding="utf-8"), []
    for paragraph, language, code in re.findall(r"((?:.+\n)+)\n```(yaml|python)\n((?s:.*?))```", text):
        names = re.findall(rf"`([\w-]+\.{'yaml' if language == 'yaml' else 'py'})`", paragraph)
        if language == "yaml":
            names.append(f"config-{len(configs)}.yaml")
            configs.append(Path(names[0]))
        if names:
            Path(names[0]).write_text(code, encoding="utf-8")
    return configs


def commands(page):
    """The arguments of each `gcdbench` command of a page, without their optional parts."""
    text = "".join(code_blocks(page, "sh")).replace("\\\n", " ")
    lines = re.findall(r"(?m)^(?:scripts/|exec )?gcdbench (.*)", text)
    return [shlex.split(re.sub(r" \[--.*?\]", "", line), comments=True) for line in lines]


def call(cli, name, *arguments, smaller):
    """Calls one command, with the settings `smaller` if it trains. Ray has its own tests, so `run` does."""
    if name in ("grid", "discover") and "--dry-run" not in arguments:
        name = name.replace("grid", "run")
        arguments += tuple(word for each in smaller for word in ("--set", each))
    status, said = cli(name, *arguments, *(["--no-analyses"] if name == "report" else []))
    assert status == 0, said


def follow(page, cli, smaller):
    for command in commands(page):
        call(cli, *command, smaller=smaller)


def choices(folder):
    """For each run that validation chose: its method, the number of candidates, and the axes."""
    specs = [gcdbench.make_specs(path)[0] for path in Path(folder).glob("runs/*/record.json")]
    return {
        (spec.method.name, spec.selection.candidates, *spec.selection.over)
        for spec in specs
        if spec.selection
    }
