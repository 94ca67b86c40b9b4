# Six baselines under each evaluator, on CUB's first 50 classes, with one budget. Sized for a CPU.
format: 1
extends: cub50-baselines
evaluator: {restarts: 10}
training: {epochs: 20}
method: {coarse_restarts: 10}
grid:
  - {method: [simgcd, legogcd], evaluator: [classifier]}
  - method: [frozen, gcd, simgcd, legogcd, selex, cms]
    evaluator: [kmeans, ss-kmeans, balanced-ss-kmeans, mean-shift-ward]
