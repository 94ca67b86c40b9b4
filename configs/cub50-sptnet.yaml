# SPTNet beside its live SimGCD parent, on CUB's first 50 classes. Far shorter than published, to fit a CPU.
format: 1
extends: cub50-baselines
training: {epochs: 3, batch_size: 32, views: live}
seeds: [0]
grid:
  - {method: [simgcd], evaluator: [classifier, ss-kmeans]}
  - {method: [sptnet], method.parent.training.epochs: [3], training.epochs: [1], evaluator: [classifier, ss-kmeans]}
  - {method: [frozen], evaluator: [ss-kmeans]}
