# SelEx with and without ConGCD, each at the rate that it chooses. SelEx needs higher rates than cars50-study offers.
format: 1
extends: cars50-study
seeds: [0, 1, 2]
grid:
  - method: [selex]
    ffn.name: [standard, consensus]
    training.backbone_lr_scale: [0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3]
  - {method: [frozen]}
