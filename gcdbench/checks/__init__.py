"""The contract of each kind of component, run on tiny made-up data."""
