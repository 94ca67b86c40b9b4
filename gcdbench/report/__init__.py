"""One page about an output folder, with its figures."""
