"""The record that an upstream stage keeps in the cache."""

from gcdbench.store.records import CacheRecord


class UpstreamRecord(CacheRecord):
    """The mean loss of each epoch, the training time in seconds, and the stage's own measurements."""

    losses: list[float]
    seconds: float
    diagnostics: dict[str, float]
