# The threshold's rank, which the paper does not give, on CUB. Sized for a GPU.
format: 1
dataset: {name: cub, root: data/cub}
backbone: {name: dino-vitb16, trained_blocks: 2}
method: simgcd
ffn: {init: slice}    # the paper's equations, on any backbone
training: {epochs: 200, views: live}
seeds: [0, 1, 2]
grid:
  - ffn.name: [standard, consensus]
    ffn.r: [0.1, 0.25, 0.5, 0.75, 0.9]
  - method: [frozen]
