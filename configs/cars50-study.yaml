# ConGCD's ablations on Cars-50. Every row chooses its blocks' learning rate on the labelled images alone.
format: 1
extends: cars50
select: {over: [training.backbone_lr_scale], seeds: [0, 1], epochs_scale: 2}
grid:
  - ffn.name: [standard, moe, consensus, consensus-no-dominant, consensus-no-contextual, consensus-no-scheduler]
    training.backbone_lr_scale: &rates [0.0003, 0.001, 0.003, 0.01, 0.03]
  - {method: [frozen]}
  - ffn:    # The units and the gate of `slice` train at 0.01 in every candidate, where they collapse.
      - {name: consensus, init: fitted}
      - {name: consensus, init: slice, unit_lr_scale: ffn, gate_lr_scale: ffn}
    training.backbone_lr_scale: *rates
    seeds: [0, 1, 2]
  - {ffn.name: [consensus], ffn.K: [4, 12], training.backbone_lr_scale: *rates, seeds: [0, 1, 2]}
  - {ffn.name: [consensus], ffn.r: [0.25, 0.75], training.backbone_lr_scale: *rates, seeds: [0, 1, 2]}
  - {ffn.name: [consensus], ffn.eta: [0.0, 2.0], training.backbone_lr_scale: *rates, seeds: [0, 1, 2]}
