# Compares ConGCD's starts, rankings and learning rates on the labelled images of Cars-50 and CUB-50.
# The default on DINOv2 is the consensus candidate with the best mean score over both datasets and both methods.
format: 1
extends: cars50
seeds: [0]
select: {over: [ffn], seeds: [0, 1], epochs_scale: 2}
grid:
  - method: &methods [simgcd, selex]
    ffn: &candidates
      - {name: standard}
      - {name: consensus, init: beside, rank: channel, unit_lr_scale: 0.1, gate_lr_scale: backbone}
      - {name: consensus, init: beside, rank: channel, unit_lr_scale: 1.0, gate_lr_scale: 1.0}
      - {name: consensus, init: beside, rank: within-token, unit_lr_scale: 0.1, gate_lr_scale: backbone}
      - {name: consensus, init: fitted, rank: channel, unit_lr_scale: backbone, gate_lr_scale: backbone}
  - dataset: &cub [{name: cub, root: data/cub, max_classes: 50, known_classes: 25}]
    training.epochs: [7]
    method: *methods
    ffn: *candidates
  - {method: [frozen]}
  - {method: [frozen], dataset: *cub}
