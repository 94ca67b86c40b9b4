# Does EAGC's gain come from its gradients, or from its warm start, neck and faster heads? Sized for a GPU.
format: 1
dataset: {name: cub, root: data/cub}
backbone: dino-vitb16
method: {name: simgcd, entropy_weight: 1}
seeds: [0, 1, 2]
grid:
  - addons: [[], [eagc], [{name: eagc, anchor_weight: 0, projection_weight: 0}]]
  - method: [frozen]
