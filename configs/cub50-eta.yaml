# The scheduler's reach, which the paper does not give, on CUB's first 50 classes. Sized for a CPU.
format: 1
dataset: {name: cub, root: data/cub, max_classes: 50, known_classes: 25}
backbone: {name: dinov2-vits14, image_size: 112, trained_blocks: 2}
method: simgcd
ffn:
  primitives: {epochs: 100}
training: {epochs: 15, views: 8}
seeds: [0, 1]
grid:
  - ffn.name: [standard, consensus]
    ffn.eta: [0.0, 0.5, 1.0, 2.0]
  - method: [frozen]
