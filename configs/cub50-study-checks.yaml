# What the paper's equations cost on DINOv2 when the units train at the blocks' rate, on CUB's first 50 classes.
format: 1
extends: cub50-components
evaluator: {name: balanced-ss-kmeans, restarts: 10}    # the paper's, for every row
ffn: {init: slice, unit_lr_scale: ffn, gate_lr_scale: ffn, fit: {seed: 0}}
training: {epochs: 8, precision: bf16}
seeds: [0, 1, 2]
grid:
  - method: [simgcd, {name: selex, coarse_restarts: 10}]
    ffn.name: [standard, consensus]
    training: [{backbone_lr_scale: 0.01, ffn_lr_scale: 0.01}, {backbone_lr_scale: 0.05, ffn_lr_scale: 0.05}]
  - {method: [frozen]}
