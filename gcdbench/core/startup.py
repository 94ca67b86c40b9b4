"""Start-up settings for the processes that gcdbench itself starts. A user's process is left as it is."""

import atexit
import gc

_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000


def collect_garbage_rarely() -> None:
    """Spares the second that the garbage collector takes to scan large libraries at import and at exit."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
