"""Lets runs that read the same batches take turns, so that the work which they have in common is done once.

Each member of a group runs the code that it would run alone, on a thread of its own. Only one thread runs at
a time, with that member's random generators, so no member can tell that there are others. A member gives up
its turn whenever it asks `share` for its next batch. Threads are needed because a method's `before_epoch` may
ask for batches from the middle of its own code.
"""

import ctypes
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import torch

from gcdbench.engine import hardware

When = tuple[int, int]
"""An epoch, and a phase within it. The member that is furthest behind is served first, and so catches up."""
Produce = Callable[[Sequence[Any]], Iterable[Sequence[Any]]]
"""Takes what each of some members wants. For each batch, it yields one item for each of them."""

_END = object()
_this_thread = threading.local()


class Job(NamedTuple):
    """The work of one member, and a context that surrounds each of its turns."""

    run: Callable[[], None]
    turn: Callable[[], AbstractContextManager[Any]]


def together(jobs: Sequence[Job]) -> None:
    """Runs jobs as a group. An exception that leaves one of them stops all, and is raised here."""
    if len(jobs) == 1:
        with jobs[0].turn():
            return jobs[0].run()
    clock = _Clock(len(jobs))
    members = [_Member(job, clock) for job in jobs]
    with hardware.generators_restored():
        try:
            for member in members:
                member.resume(None)
            while waiting := {member: member.request for member in members if member.request}:
                first = min(waiting.values(), key=lambda request: request.when)
                _serve({member: own for member, own in waiting.items() if own.key == first.key})
        finally:
            for member in members:
                member.stop()


def share(when: When, key: Hashable, want: Any, produce: Produce) -> Iterator[Any]:
    """Yields the caller's item of each batch. Members that give the same key get them from one `produce`.

    Args:
        when: How far the caller has come.
        key: Stands for everything that the items depend on, apart from `want`.
        want: What the caller needs of each batch.
        produce: Makes the batches.
    """
    if (member := _member()) is None or member.is_alone:
        yield from (item for (item,) in produce([want]))
        return
    member.request = _Request(when, key, want, produce)
    try:
        with alone():  # a step may read other batches in its turn
            while (item := member.wait()) is not _END:
                yield item
    finally:
        member.request = None


@contextmanager
def alone() -> Iterator[None]:
    """Keeps the caller's turn throughout the block, as a holder of a lock that others may want has to."""
    if (member := _member()) is None:
        yield
        return
    before, member.is_alone = member.is_alone, True
    try:
        yield
    finally:
        member.is_alone = before


def seconds() -> float:
    """Reads a monotonic clock. In a group it counts an equal share of the time for each unfinished member."""
    return member.clock.read() if (member := _member()) else time.monotonic()


def _member() -> "_Member | None":
    return getattr(_this_thread, "member", None)


@dataclass(frozen=True, eq=False)
class _Request:
    when: When
    key: Hashable
    want: Any
    produce: Produce


def _serve(asking: "dict[_Member, _Request]") -> None:
    """Makes the batches of one request, and gives each member a turn for each batch."""
    produce, wants = next(iter(asking.values())).produce, [request.want for request in asking.values()]
    batches = _ending_in_a_reply(lambda: produce(wants), len(asking))
    for items in batches:
        for (member, request), item in zip(asking.items(), items, strict=True):
            if member.request is request:
                member.resume(item)
        if not any(member.request is request for member, request in asking.items()):
            return


def _ending_in_a_reply(batches: Callable[[], Iterable[Sequence[Any]]], count: int) -> Iterator[Sequence[Any]]:
    """Yields the batches, and then their end or their error, which each member would have met alone too."""
    try:
        yield from batches()
    except (Exception, SystemExit) as error:
        yield [error] * count
    else:
        yield [_END] * count


class _Clock:
    def __init__(self, members: int) -> None:
        self._members, self._earlier, self._since = members, 0.0, time.monotonic()

    def read(self) -> float:
        return self._earlier + (time.monotonic() - self._since) / self._members

    def leave(self) -> None:
        self._earlier, self._since, self._members = self.read(), time.monotonic(), self._members - 1


class _Stopped(BaseException):
    """Unwinds a member's thread when its group stops."""


class _Member:
    def __init__(self, job: Job, clock: _Clock) -> None:
        self.clock, self.is_alone = clock, False
        self.request: _Request | None = None
        self._job, self._generators = job, hardware.generator_states()
        self._replies, self._turn_ended = SimpleQueue[Any](), SimpleQueue[BaseException | None]()
        # A new thread would start with torch's default number of threads, and on the first GPU.
        settings = torch.get_num_threads(), torch.cuda.current_device() if hardware.gpus() else 0
        self._thread = threading.Thread(target=self._run, args=settings, daemon=True)
        self._thread.start()

    def resume(self, reply: Any) -> None:
        """Gives the member a turn, which lasts until it waits again or ends."""
        hardware.set_generator_states(self._generators)
        with self._job.turn():
            self._replies.put(reply)
            if error := self._end_of_the_turn():
                raise error
        self._generators = hardware.generator_states()

    def _end_of_the_turn(self) -> BaseException | None:
        while True:
            with suppress(Empty):  # Ctrl-C does not wake this thread if the system has given it to another
                return self._turn_ended.get(timeout=0.2)

    def wait(self) -> Any:
        """Ends the turn, on the member's own thread, and returns the reply with which the next one starts."""
        self._turn_ended.put(None)
        if isinstance(reply := self._replies.get(), BaseException):
            raise reply
        return reply

    def stop(self) -> None:
        """Python gives Ctrl-C to the main thread only, so it is passed on to one that may be in its turn."""
        if self._thread.is_alive():
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Stopped))
            self._replies.put(_Stopped())
            self._thread.join()

    def _run(self, threads: int, gpu: int) -> None:
        try:
            _this_thread.member = self
            torch.set_num_threads(threads)
            if gpu:
                torch.cuda.set_device(gpu)
            if self._replies.get() is None:
                self._job.run()
            self.request = None
            self.clock.leave()
            self._turn_ended.put(None)
            self._replies.get()  # `stop` must find the thread within this block
        except BaseException as error:
            self._turn_ended.put(error)
