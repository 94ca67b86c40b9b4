"""Add-ons: ideas that can be added to any method."""
