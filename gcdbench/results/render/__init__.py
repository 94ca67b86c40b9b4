"""Writes a leaderboard for the terminal, Markdown and LaTeX."""
