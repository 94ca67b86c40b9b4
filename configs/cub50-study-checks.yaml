# Checks on cub50-study, planned after its scores. Is the loss due to the rates chosen, or to how the units start?
format: 1
extends: cub50-study
seeds: [0, 1, 2]
select: none
grid:
  - method: [simgcd, {name: selex, coarse_restarts: 10}]
    ffn.name: [standard, consensus]
    training: &rates
      - {backbone_lr_scale: 0.01, ffn_lr_scale: 0.01}
      - {backbone_lr_scale: 0.05, ffn_lr_scale: 0.05}
  - ffn:    # narrow units beside the pretrained FFN, with everything else as under `slice`
      - name: consensus
        init: beside
        beside_width: 0.02
        rank: channel
        schedule: literal
        gate_limit: null
        unit_lr_scale: ffn
        gate_lr_scale: ffn
    training: *rates
  - {method: [frozen]}
