"""The command line: it parses arguments, calls the API, and prints tables, progress and errors."""

import lazy_loader

# The modules that print results are imported on first use, which keeps `--help` fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
