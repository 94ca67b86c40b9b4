"""Config files and overrides into run specs."""
