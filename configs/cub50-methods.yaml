# Every method that can use a token bank, on CUB's first 50 classes, with one budget. Sized for a CPU.
format: 1
dataset: {name: cub, root: data/cub, max_classes: 50, known_classes: 25}
backbone: {name: dinov2-vits14, image_size: 112, trained_blocks: 1}
evaluator: {restarts: 10}
training: {epochs: 20, views: 8}
method: {coarse_restarts: 10}
seeds: [0, 1, 2]
grid:
  - method: [simgcd, legogcd]
    evaluator: [classifier]
  - method: [frozen, gcd, simgcd, legogcd, selex, cms]
    evaluator: [kmeans, ss-kmeans, balanced-ss-kmeans, mean-shift-ward]
