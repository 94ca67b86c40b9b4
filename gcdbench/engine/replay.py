"""Replays a training step as a CUDA graph, which spares the time of Python and of launching each kernel."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Protocol

import torch
from torch import Tensor

from gcdbench.engine import hardware

SWITCH = "GCDBENCH_REPLAY"
_EAGER_STEPS = 2
"""These first steps make what cannot be made during a capture: optimisers' state, and compiled kernels."""

Results = Mapping[str, Tensor]
Step = Callable[..., Results]


class Graphs(Protocol):
    """A device's way to capture and replay. `gcdbench check` has one for the CPU."""

    def capture(self, step: Callable[[], Results]) -> tuple[Results, Callable[[], None]]:
        """Takes the step once. Returns its results, and a function that repeats it on the same tensors."""

    def beside(self) -> AbstractContextManager[Any]:
        """Returns a context whose work follows all that is queued, and may overlap with what comes later."""

    def join(self) -> None:
        """Makes later work wait for the work of those contexts."""


def is_on() -> bool:
    return os.environ.get(SWITCH) == "1"


def graphs_if_on() -> Graphs | None:
    return CudaGraphs() if is_on() and hardware.gpus() else None


class CudaGraphs:
    """Each run has a stream of its own, so that the small steps of a group fill the card together."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._graph: torch.cuda.CUDAGraph | None = None

    def capture(self, step: Callable[[], Results]) -> tuple[Results, Callable[[], None]]:
        if self._graph is None:
            torch.cuda.empty_cache()  # a graph cannot use the memory that the eager steps left
        graph = torch.cuda.CUDAGraph()
        # Another thread may be pinning the next batch meanwhile.
        graph.capture_begin(pool=self._pool, capture_error_mode="relaxed")
        try:
            results = step()
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
        self._graph = graph  # the last one has kept the pool alive until now
        graph.replay()
        return results, graph.replay

    def beside(self) -> AbstractContextManager[Any]:
        self._stream.wait_stream(torch.cuda.current_stream())
        return torch.cuda.stream(self._stream)

    def join(self) -> None:
        torch.cuda.current_stream().wait_stream(self._stream)


class Replay:
    """Takes the steps of one training. Python's values are fixed in a graph, so each epoch captures its own.

    Attributes:
        failure: Why the steps are no longer replayed, or an empty string.
    """

    def __init__(self, graphs: Graphs) -> None:
        self.failure, self._graphs, self._eager_left = "", graphs, _EAGER_STEPS
        self._inputs: list[Tensor] = []
        self._captured: tuple[Results, Callable[[], None]] | None = None

    def __call__(
        self, step: Step, inputs: Sequence[Tensor], optimisers: Sequence[torch.optim.Optimizer]
    ) -> Results:
        """Equals `step(*inputs)`. Call `end_epoch` before reading the results or the weights."""
        self._graphs.join()
        self._inputs = self._inputs or [torch.empty_like(each) for each in inputs]
        if self.failure or [each.shape for each in inputs] != [each.shape for each in self._inputs]:
            return step(*inputs)  # such as an epoch's last, smaller batch
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        with self._graphs.beside():
            if self._captured:
                self._captured[1]()
                results = self._captured[0]
            else:
                with _capturable(optimisers):
                    results = self._warm_up_or_capture(lambda: step(*self._inputs))
            return {name: value.detach().clone() for name, value in results.items()}

    def _warm_up_or_capture(self, step: Callable[[], Results]) -> Results:
        if self._eager_left:
            self._eager_left -= 1
            return step()
        try:
            self._captured = self._graphs.capture(step)
        except RuntimeError as error:  # a capture runs no kernel, so no weight has changed
            cause = str(error).strip().partition("\n")[0]
            self.failure = f"The step could not be captured as a CUDA graph, so it runs eagerly: {cause}"
            return step()
        return self._captured[0]

    def end_epoch(self) -> None:
        self._graphs.join()
        self._captured = None

    def wrap(self, step: Callable[..., Tensor], optimiser: torch.optim.Optimizer) -> Callable[..., Tensor]:
        """Starts an epoch of an upstream stage, which may read each step's result at once."""
        self.end_epoch()

        def replayed(*inputs: Tensor) -> Tensor:
            results = self(lambda *own: {"": step(*own)}, inputs, [optimiser])
            self._graphs.join()
            return results[""]

        return replayed


@contextmanager
def _capturable(optimisers: Sequence[torch.optim.Optimizer]) -> Iterator[None]:
    """Makes Adam count its steps on the GPU. The flag is kept out of checkpoints, which a CPU may resume."""
    groups = [
        (optimiser, group)
        for optimiser in optimisers
        for group in optimiser.param_groups
        if group.get("capturable") is False and hardware.gpus()
    ]
    for optimiser, group in groups:
        group["capturable"] = True
        for weight in group["params"]:
            if "step" in (state := optimiser.state.get(weight, {})):
                state["step"] = state["step"].to(weight.device)
    try:
        yield
    finally:
        for _, group in groups:
            group["capturable"] = False
