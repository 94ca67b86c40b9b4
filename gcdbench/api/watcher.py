"""The interface through which the command line follows the work of the public functions."""

from gcdbench.grid.plan import Plan
from gcdbench.grid.tasks import Event
from gcdbench.store.records import SearchTrial


class Watcher:
    """Receives reports of progress, and by default ignores them. It is not public."""

    def planned(self, plan: Plan) -> None:
        """Is called before the tasks of a plan start."""

    def happened(self, event: Event) -> None:
        """Is called with each event of a task."""

    def tried(self, label: str, trial: SearchTrial) -> None:
        """Is called when a trial of a search ends."""

    def advanced(self, work: str, done: float, total: float | None) -> None:
        """Is called with the progress of work outside a grid, such as a download."""
