"""What a process of gcdbench's own does first. A caller's process is left as it is."""

import atexit
import gc

_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000


def collect_garbage_rarely() -> None:
    """Searching large libraries for cycles, as they are imported and at the exit, takes a second."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
