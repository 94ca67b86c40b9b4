from . import components, findings, leaderboard, output, progress, upkeep

__all__ = ["components", "findings", "leaderboard", "output", "progress", "upkeep"]
