"""The public functions. Each command is a thin call of one, and each imports only what it needs."""
