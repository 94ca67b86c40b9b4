# Which part of ConGCD matters, on SimGCD, DINOv2 and CUB. Sized for a GPU.
format: 1
dataset: {name: cub, root: data/cub}
backbone: {name: dinov2-vitb14, image_size: 224, trained_blocks: 2}
method: simgcd
training: {epochs: 200, views: live}
seeds: [0, 1, 2]
grid:
  - ffn.name: [standard, moe, consensus, consensus-no-dominant, consensus-no-contextual, consensus-no-scheduler]
  - method: [frozen]
