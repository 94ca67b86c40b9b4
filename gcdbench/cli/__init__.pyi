from . import components, findings, output, progress, upkeep

__all__ = ["components", "findings", "output", "progress", "upkeep"]
