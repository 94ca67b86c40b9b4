"""Handles Ctrl-C and termination signals, so that a stopped command says so and never exits with 0."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gcdbench import cli


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Exits with 128 plus the signal's number, even if a library swallows the `KeyboardInterrupt`."""
    received: list[int] = []

    def stop(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1 or sys.exception() is None:  # a second one must not cut the clean-up short
            raise KeyboardInterrupt

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        if received:
            with suppress(OSError):  # the terminal may be gone
                cli.output.complain("Stopped", "finished work is kept. Call the same command again to go on.")
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:
            sys.exit(128 + received[0])
