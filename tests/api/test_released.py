"""A program written against a release keeps working: each of its names, arguments and options is there."""

import inspect
from functools import reduce
from pathlib import Path

import pytest
import typer.main

import gcdbench
from gcdbench.cli.commands import app

LINES = Path(__file__).with_name("released.txt").read_text(encoding="utf-8").splitlines()
NAMES = [line for line in LINES if line.startswith("gcdbench.")]
COMMANDS = [line for line in LINES if line.startswith("gcdbench ")]


def signature_faults(old, new):
    """Lists the ways in which a call that fits `old` could fail, or mean something else, with `new`."""
    before, after = inspect.signature(old).parameters, inspect.signature(new).parameters

    def positional(parameters):
        return [name for name, each in parameters.items() if each.kind < each.KEYWORD_ONLY]

    def required(parameters):
        named = [
            each for each in parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        return {each.name for each in named if each.default is each.empty}

    faults = [f"lost {name}" for name in before if name not in after]
    faults += [f"now requires {name}" for name in sorted(required(after) - required(before))]
    if positional(after)[: len(positional(before))] != positional(before):
        faults.append("changed the order of its arguments")
    return faults


def faults_of(line):
    path, bracket, arguments = line.removeprefix("gcdbench.").partition("(")
    *parents, name = path.split(".")
    owner = reduce(getattr, parents, gcdbench)
    if inspect.ismodule(owner):
        present = name in owner.__all__
    else:  # A field without a default is only an annotation.
        present = hasattr(owner, name) or any(name in inspect.get_annotations(base) for base in owner.__mro__)
    if not present:
        return ["is gone"]
    return signature_faults(eval(f"lambda {arguments[:-1]}: None"), getattr(owner, name)) if bracket else []


def test_every_released_name_takes_the_arguments_that_it_took():
    assert len(NAMES) > 300
    assert {line: faults for line in NAMES if (faults := faults_of(line))} == {}


@pytest.mark.parametrize(
    ("new", "faults"),
    [
        (lambda a, b=1, c=2, *, d=3: None, []),
        (lambda a, b: None, ["now requires b"]),
        (lambda a, c=2, b=1: None, ["changed the order of its arguments"]),
        (lambda a, *, b=1: None, ["changed the order of its arguments"]),
        (lambda a: None, ["lost b", "changed the order of its arguments"]),
    ],
)
def test_a_breaking_change_is_noticed(new, faults):
    assert signature_faults(lambda a, b=1: None, new) == faults


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.partition(" --")[0])
def test_every_released_command_has_the_options_that_it_had(line):
    words = line.split()[1:]
    command = typer.main.get_command(app)
    for name in (word for word in words if not word.startswith("--")):
        command = command.commands[name]
    options = {option for each in command.params for option in (*each.opts, *each.secondary_opts)}
    assert {word for word in words if word.startswith("--")} <= options
