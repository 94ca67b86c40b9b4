"""What every other layer uses: errors, settings, hashes, files and the registry."""
