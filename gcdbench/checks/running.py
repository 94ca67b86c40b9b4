"""Finds the component that a name refers to, and runs the checks of its kind."""

import inspect
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from gcdbench.checks import backbones, continual, data, evaluators, rig, training
from gcdbench.checks.contract import (
    ON_THE_GPU,
    Check,
    CheckFailedError,
    CheckResult,
    NotApplicableError,
    Subject,
    in_another_process,
)
from gcdbench.checks.stand_ins import standing_in
from gcdbench.config.paths import SECTIONS, assignments, prefix_of, section_of
from gcdbench.config.reading import parse_overrides
from gcdbench.core import registry
from gcdbench.core.component import with_article
from gcdbench.core.errors import InputError, TrainingError, nearest
from gcdbench.engine import hardware

_CONTRACTS = {
    "dataset": data.DATASET,
    "backbone": backbones.BACKBONE,
    "method": [*training.METHOD, continual.STAGES],
    "ffn": training.FFN,
    "evaluator": evaluators.EVALUATOR,
    "estimator": evaluators.ESTIMATOR,
    "augmentation": data.AUGMENTATION,
    "addon": [*training.ADDON, continual.STAGES],
}


def check_named(name: str, kind: str | None, overrides: Iterable[str]) -> list[CheckResult]:
    """Checks every component of that name. An override without a section sets one of its parameters."""
    typed = parse_overrides(overrides)
    kinds, results = _kinds_of(name, kind), list[CheckResult]()
    with standing_in(), hardware.using(1, gpu=0), in_another_process(0):
        for each in kinds:
            prefix = prefix_of(each, name)
            settings = {key if section_of(key) in SECTIONS else f"{prefix}.{key}": own for key, own in typed}
            with tempfile.TemporaryDirectory(prefix="gcdbench-check-") as folder:
                subject = Subject(each, name, assignments(settings), Path(folder))
                _require_settings(subject)
                results += _results(subject)
    return results


def lacks_a_gpu_check(results: Iterable[CheckResult]) -> bool:
    """Tells whether a machine with a GPU would have run one more check."""
    kinds = {result.kind for result in results}
    return not _has_gpu() and any(check.name == ON_THE_GPU for kind in kinds for check in _CONTRACTS[kind])


def _has_gpu() -> bool:
    return torch.cuda.is_available()


def _kinds_of(name: str, kind: str | None) -> list[str]:
    kinds = [registry.kind_named(kind)] if kind else registry.ALL_KINDS
    if found := [each for each in kinds if name in registry.names(each)]:
        return found
    stem = name.removesuffix(".py")
    guess = nearest(stem, (known for each in kinds for known in registry.names(each)))
    if Path(f"{stem}.py").is_file() and not (registry.plugins() or registry.breakage()):
        hint = f"If it is in {stem}.py, call `gcdbench check {Path(stem).name} --plugin {stem}.py`."
    else:
        hint = (
            f"Did you mean '{guess}'?" if guess else "`gcdbench list` shows them, and --plugin adds a file."
        )
    raise InputError(f"There is no {kind or 'component'} {name!r}. {hint}{registry.breakage()}")


def _require_settings(subject: Subject) -> None:
    try:
        subject.params()
    except InputError as error:
        raise InputError(str(error).replace("Add it to the config.", "Give it with --set.")) from None
    if subject.kind in ("method", "ffn", "addon"):
        rig.spec_of(subject)
    elif unused := [path for path in subject.settings if section_of(path) != subject.kind]:
        raise InputError(
            f"--set {unused[0]}: the checks of {with_article(subject.kind)} use only its own "
            "settings. Remove it."
        )


def _results(subject: Subject) -> Iterator[CheckResult]:
    blocker = ""
    for check in _CONTRACTS[subject.kind]:
        if not check.applies(subject) or (check.name == ON_THE_GPU and not _has_gpu()):
            continue
        named = subject.kind, subject.name, check.name
        try:
            if blocker:
                raise NotApplicableError(f"fix '{blocker}' first")
            check.run(subject)
        except NotApplicableError as reason:
            yield CheckResult(*named, "skipped", str(reason))
        except Exception as error:
            blocker = check.name if check.blocks else ""
            yield CheckResult(*named, "failed", _explained(error, check, subject))
        else:
            yield CheckResult(*named, "passed")


def _explained(error: Exception, check: Check, subject: Subject) -> str:
    """Says what failed, where in the user's code, and what to change if the error does not say so itself."""
    message = str(error) if isinstance(error, CheckFailedError) else registry.blame(error)
    if not re.search(r", line \d+\.", message):
        message += _place(subject, message)
    says_the_fix = isinstance(error, CheckFailedError | InputError | TrainingError)
    applies = not says_the_fix and re.search(check.advice_for, f"{type(error).__name__}: {error}")
    return f"{message} {check.advice}".strip() if applies else message


def _place(subject: Subject, message: str) -> str:
    """Locates the plugin's hook that a message is about, or else its class."""
    if not (plugin := registry.plugins().get((subject.kind, subject.name))):
        return ""
    about_a_term = (
        ["loss", "change_terms", "objective"] if re.search(r"(term|gradient of) '", message) else []
    )
    for name in (*re.findall(r"(\w+)\(\)", message), *about_a_term):
        hook = inspect.unwrap(getattr(plugin.component, name, len))
        if inspect.isfunction(hook) and not hook.__module__.startswith("gcdbench."):
            return f" See {hook.__code__.co_filename}, line {hook.__code__.co_firstlineno}."
    return f" See {plugin.place}."
