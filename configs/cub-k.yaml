# The number of primitives, on SimGCD, DINO and CUB. Sized for a GPU.
format: 1
dataset: {name: cub, root: data/cub}
backbone: {name: dino-vitb16, trained_blocks: 2}
method: simgcd
ffn: {init: slice}    # the paper's equations, on any backbone
training: {epochs: 200, views: live}
seeds: [0, 1, 2]
grid:
  - ffn.name: [standard, consensus]
    ffn.K: [4, 6, 7, 8, 9, 10, 12]
  - method: [frozen]
