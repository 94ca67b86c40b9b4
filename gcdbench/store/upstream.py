"""The record that an upstream stage keeps in the cache."""

from typing import Any

from pydantic import model_validator

from gcdbench.store.records import CacheRecord


class UpstreamRecord(CacheRecord):
    """The mean loss of each epoch, the training time in seconds, and the stage's own measurements."""

    losses: list[float]
    seconds: float
    diagnostics: dict[str, float]

    @model_validator(mode="before")
    @classmethod
    def _read_released_primitives(cls, values: Any) -> Any:
        """Released records of primitives hold their one measurement at the top level."""
        if "mask_peak" in values:
            return {**values, "diagnostics": {"mask_peak": values["mask_peak"]}}
        return values
