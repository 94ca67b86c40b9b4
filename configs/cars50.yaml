# ConGCD against the standard FFN on Stanford Cars' first 50 classes, cut to their boxes. 315 steps a run.
format: 1
dataset:
  name: cars
  root: data/cars-crops
  max_classes: 50
  known_classes: [0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30, 32, 34, 36, 38, 40, 42, 44, 46, 48]
backbone: {name: dinov2-vits14, image_size: 112, trained_blocks: 2}
method: simgcd
evaluator: {name: balanced-ss-kmeans, restarts: 10}    # the ConGCD paper's, for every row
ffn:
  primitives: {epochs: 40, batch_size: 32, lr: 0.001}
  # With these ten units, null equals the default and keeps the stored runs' hashes.
  # Set it back to 10 before you change K or M, or run an ablation that drops units.
  lr_reference_units: null
training: {epochs: 5, batch_size: 32, views: 4, precision: float32, backbone_lr_scale: 0.003}
seeds: [0, 1, 2, 3, 4]
grid:
  - ffn.name: [standard, consensus]
  - method: [frozen]
  - {method: [selex], ffn.name: [standard, consensus], seeds: [0, 1, 2]}
