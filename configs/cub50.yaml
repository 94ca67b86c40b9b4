# The comparison of cars50 on CUB's first 50 classes. 322 steps a run.
format: 1
extends: cars50
dataset: {name: cub, root: data/cub, max_classes: 50, known_classes: 25}
training: {epochs: 7}
