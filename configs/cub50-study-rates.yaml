# A check on cub50-study, planned after its scores: standard against consensus at each rate that either chose.
format: 1
extends: cub50-study
seeds: [0, 1, 2]
select: none
grid:
  method: [simgcd, selex]
  ffn.name: [standard, consensus]
  training:
    - {backbone_lr_scale: 0.01, ffn_lr_scale: 0.01}
    - {backbone_lr_scale: 0.05, ffn_lr_scale: 0.05}
