"""Clustering algorithms. Their results are in the order of the points, and a label of -1 means unlabelled."""
