"""What is kept on disk: run records, their checksums and the cache."""
