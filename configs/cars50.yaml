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
ffn:    # All seeds share one model of the primitives, and one fit.
  init: beside
  primitives: {epochs: 40, batch_size: 32, lr: 0.001, seed: 0}
  fit: {seed: 0}
training: {epochs: 5, batch_size: 32, views: 4, precision: float32, backbone_lr_scale: 0.003}
seeds: [0, 1, 2, 3, 4]
grid:
  - ffn.name: [standard, consensus]
  - method: [frozen]
  - {method: [selex], ffn.name: [standard, consensus], seeds: [0, 1, 2]}
