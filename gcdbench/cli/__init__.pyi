from . import findings, output, progress, upkeep

__all__ = ["findings", "output", "progress", "upkeep"]
