"""The network that is trained: a frozen prefix followed by the last blocks."""
