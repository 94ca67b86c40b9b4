"""The parts that methods are built from and plugged into."""
