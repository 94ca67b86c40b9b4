# Tunes SimGCD with and without ConGCD on Cars-50. Each gets the same number of trials, on the labelled images alone.
format: 1
extends: cars50
seeds: [0, 1, 2]
grid: {ffn.name: [standard, consensus]}
select: {seeds: [0], epochs_scale: 2}
search:
  space:
    training.backbone_lr_scale: {loguniform: [0.001, 0.03]}
    ffn.unit_lr_scale: {loguniform: [0.001, 0.1]}
    ffn.r: {uniform: [0.1, 0.9]}
  samples: 12
  algorithm: optuna
  scheduler: asha
