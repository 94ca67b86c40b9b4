"""Clustering algorithms. Rows keep their order, and a label of -1 means unlabelled."""
