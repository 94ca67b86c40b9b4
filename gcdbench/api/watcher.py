"""How the command follows work that the public functions do."""

from gcdbench.grid.plan import Plan
from gcdbench.grid.tasks import Event


class Watcher:
    """Told how a grid goes. Not public."""

    def planned(self, plan: Plan) -> None:
        pass

    def happened(self, event: Event) -> None:
        pass

    def advanced(self, work: str, done: float, total: float | None) -> None:
        """Of work outside a grid, such as a download."""
