"""A benchmark harness for Generalized Category Discovery.

The public interface is listed in `__init__.pyi`. Each name is imported when it is first used.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
