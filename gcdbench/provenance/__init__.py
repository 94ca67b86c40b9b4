"""What code a plugin consists of, so that it can be hashed and sent to other machines."""
