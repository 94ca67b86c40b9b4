"""The examples in docstrings run, and everything public documents its arguments and its result."""

import ast
import doctest
import importlib
import inspect
import itertools
import textwrap
from functools import cached_property

import griffe
import pytest

import gcdbench
from support import ROOT

WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("gcdbench/**/*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("gcdbench.")


def exported(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from exported(value)
        elif is_ours(value) and (inspect.isclass(value) or inspect.isfunction(value)):
            yield value


def sections(docstring, *kinds):
    parsed = griffe.Docstring(docstring or "").parse("google", warnings=False)
    return [section for section in parsed if section.kind.value in kinds]


def described(*docstrings):
    """The names under `Args:` and `Attributes:`."""
    found = [section for each in docstrings for section in sections(each, "parameters", "attributes")]
    return {entry.name.lstrip("*") for section in found for entry in section.value if entry.description}


def arguments(function):
    names = inspect.signature(function).parameters
    return [name for name in names if name not in ("self", "cls") and not name.startswith("_")]


def function_gaps(function, docstrings):
    """An override may leave its arguments and its result to the docstring of the hook that it overrides."""
    if not any(docstrings):
        return ["a docstring"]
    gaps = [f"Args: {name}" for name in arguments(function) if name not in described(*docstrings)]
    has_result = function.__annotations__.get("return") not in (None, "None")
    if has_result and not any(sections(each, "returns", "yields") for each in docstrings):
        gaps.append("Returns:")
    return gaps


def fields_with_docstrings(cls):
    body = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0].body
    return {
        first.target.id
        for first, second in itertools.pairwise(body)
        if isinstance(first, ast.AnnAssign) and isinstance(second, ast.Expr)
    }


def class_gaps(cls):
    bases = [base for base in cls.__mro__ if is_ours(base)]
    gaps = [] if cls.__doc__ else ["a docstring"]

    constructor = getattr(cls, "__new__" if hasattr(cls, "_fields") else "__init__")
    fields = getattr(cls, "model_fields", {})
    names = (
        fields or getattr(cls, "_fields", None) or (arguments(constructor) if is_ours(constructor) else ())
    )
    known = described(constructor.__doc__, *(base.__doc__ for base in bases))
    known |= {name for name, field in fields.items() if field.description}
    known |= {name for base in bases for name in fields_with_docstrings(base)}
    gaps += [f"Args or Attributes: {name}" for name in names if name not in known]

    public = {name for base in bases for name in vars(base) if not name.startswith("_")}
    for name in public - set(names) | {"__call__"}:
        members = [vars(base)[name] for base in bases if name in vars(base)]
        if members and isinstance(members[0], property | cached_property):
            gaps += [] if any(each.__doc__ for each in members) else [f"{name}: a docstring"]
        elif members and is_ours(function := getattr(cls, name)) and inspect.isroutine(function):
            docstrings = [each.__doc__ for each in members]
            gaps += [f"{name}(): {gap}" for gap in function_gaps(function, docstrings)]
    return sorted(gaps)


def gaps_of(value):
    return class_gaps(value) if inspect.isclass(value) else function_gaps(value, [value.__doc__])


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_in_docstrings_give_what_they_show(module):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.testmod(importlib.import_module(module), optionflags=flags, verbose=False).failed == 0


@pytest.mark.parametrize(
    "value", dict.fromkeys(exported(gcdbench)), ids=lambda value: f"{value.__module__}.{value.__name__}"
)
def test_everything_public_documents_its_arguments_and_its_result(value):
    if gaps := gaps_of(value):
        pytest.fail(f"{value.__name__} lacks {'; '.join(gaps)}", pytrace=False)


def test_a_missing_argument_or_result_is_noticed():
    def add(first, second) -> int:
        """Add two numbers.

        Args:
            first: A number.
        """

    assert gaps_of(add) == ["Args: second", "Returns:"]
