"""What stands in for the feed-forward layer of the last blocks."""
