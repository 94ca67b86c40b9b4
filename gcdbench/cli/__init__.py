"""Arguments in; tables, progress and errors out."""

import lazy_loader

# `--help` needs none of the modules that show results.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
