# ConGCD with plain slices as its units, on CUB's first 50 classes. Hours on two cores, which should have bf16.
format: 1
extends: cub50-study-checks
seeds: [0, 1, 2, 3, 4]
select: {over: [training], seeds: [0], epochs_scale: 3}
grid:
  - ffn.name: [standard, moe, consensus, consensus-no-dominant, consensus-no-contextual, consensus-no-scheduler]
    training: &rates    # of the two blocks, new units included: 0.001, 0.005 and 0.025
      - {backbone_lr_scale: 0.01, ffn_lr_scale: 0.01}
      - {backbone_lr_scale: 0.05, ffn_lr_scale: 0.05}
      - {backbone_lr_scale: 0.25, ffn_lr_scale: 0.25}
  - {method: [frozen]}
  - {method: [{name: selex, coarse_restarts: 10}], ffn.name: [standard, consensus], training: *rates}
  - {ffn.name: [consensus], ffn.K: [4, 12], training: *rates, seeds: [0, 1, 2]}
  - {ffn.name: [consensus], ffn.r: [0.25, 0.75], training: *rates, seeds: [0, 1, 2]}
  - {ffn.name: [consensus], ffn.eta: [0.0, 2.0], training: *rates, seeds: [0, 1, 2]}
