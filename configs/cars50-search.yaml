# Tunes SimGCD with and without ConGCD on Cars-50. Each gets the same number of trials, on the labelled images alone.
format: 1
extends: cars50-fitted
grid:
  - ffn.name: [standard, consensus]
  - method: [frozen]
seeds: [0, 1, 2]
select: {seeds: [0], epochs_scale: 1.8}
search:
  space:
    training.backbone_lr_scale: {loguniform: [0.0003, 0.03]}
    ffn.unit_lr_scale: {loguniform: [0.001, 0.1]}
    ffn.eta: {uniform: [0.0, 2.0]}
  samples: 15
  algorithm: optuna
  scheduler: asha
