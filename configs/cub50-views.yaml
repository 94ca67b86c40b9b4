# What a token bank of V views, and bf16, cost in accuracy at equal epochs. Sized for a CPU.
format: 1
extends: cub50-baselines
training: {epochs: 15, views: 8, precision: float32, backbone_lr_scale: 0.1}
grid:
  - {method: [simgcd], training.views: [2, 4, 8, 16, live], evaluator: [classifier, kmeans]}
  # This is several times slower on a CPU without bf16: see benchmarks/simulated_bf16.py.
  - {method: [simgcd], training.precision: [bf16], evaluator: [classifier, kmeans]}
  - {method: [frozen], evaluator: [kmeans]}
