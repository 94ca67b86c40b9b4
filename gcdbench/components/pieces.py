"""Cuts a batch into pieces whose intermediate values stay in a CPU's cache."""

from torch import Tensor


def rows_at_once(batch: Tensor, size_of_a_row: int, size_of_a_piece: int) -> int:
    """Returns the number of the batch's rows that make one piece. On a GPU that is all of them."""
    return max(1, size_of_a_piece // size_of_a_row if batch.is_cpu else len(batch))
