# Both estimators of the class count (the paper's Table 3), on CUB's first 50 classes. Sized for a CPU.
format: 1
dataset: {name: cub, root: data/cub, max_classes: 50, known_classes: 25}
backbone: {name: dinov2-vits14, image_size: 112, trained_blocks: 1}
num_classes: estimate
training: {epochs: 20, views: 8}
seeds: [0, 1, 2]
grid:
  - method: [frozen]
    estimator: [{name: gcd, restarts: 1}, cms]
  - method: [cms]
