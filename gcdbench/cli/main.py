"""The `gcdbench` command. Exit status: 0 done, 1 some runs or checks failed, 2 bad input."""

import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gcdbench import cli
from gcdbench.cli.commands import app
from gcdbench.cli.signals import stopping_on_signals
from gcdbench.core.errors import InputError, PluginWarning, TrainingError, explain_os_error
from gcdbench.core.startup import collect_garbage_rarely


@contextmanager
def _plugin_warnings_shown() -> Iterator[None]:
    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        if isinstance(message, PluginWarning):
            cli.output.warn(str(message))
        else:
            usual(message, *details, **more)

    usual = warnings.showwarning
    with warnings.catch_warnings(action="always", category=PluginWarning):
        warnings.showwarning = show
        yield


def main() -> None:
    # Page faults on fresh tensors take a tenth of a CPU step without huge pages. Trials inherit this.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as in trials; it is read when torch is imported
    collect_garbage_rarely()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack the table's characters
    try:
        with stopping_on_signals(), _plugin_warnings_shown():
            app(prog_name="gcdbench")
    except (InputError, OSError) as error:
        cli.output.complain("Error", explain_os_error(error) if isinstance(error, OSError) else str(error))
        sys.exit(2)
    except TrainingError as error:
        cli.output.complain("Failed", str(error))
        sys.exit(1)
