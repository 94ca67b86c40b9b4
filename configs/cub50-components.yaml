# Which part of ConGCD matters (the paper's Table 4), on CUB's first 50 classes. Sized for a CPU.
format: 1
dataset: {name: cub, root: data/cub, max_classes: 50, known_classes: 25}
backbone: {name: dinov2-vits14, image_size: 112, trained_blocks: 2}
method: simgcd
ffn:
  primitives: {epochs: 100}
training: {epochs: 15, views: 8}
seeds: [0, 1]
grid:
  - ffn.name: [standard, moe, consensus, consensus-no-dominant, consensus-no-contextual, consensus-no-scheduler]
  - method: [frozen]
