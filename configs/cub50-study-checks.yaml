# Checks on cub50-study, planned after its scores. Is the loss due to the rates chosen, or to how the units start?
format: 1
extends: cub50-study
seeds: [0, 1, 2]
select: none
grid:
  - method: [simgcd, selex]
    ffn.name: [standard, consensus]
    training: &rates
      - {backbone_lr_scale: 0.01, ffn_lr_scale: 0.01}
      - {backbone_lr_scale: 0.05, ffn_lr_scale: 0.05}
  - {ffn.name: [consensus], ffn.init: [beside], training: *rates}
  - {method: [frozen]}
