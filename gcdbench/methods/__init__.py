"""GCD methods, one file each."""
