# SPTNet beside its live SimGCD parent, on CUB's first 50 classes. Far shorter than published, to fit a CPU.
format: 1
dataset: {name: cub, root: data/cub, max_classes: 50, known_classes: 25}
backbone: {name: dinov2-vits14, image_size: 112, trained_blocks: 1}
training: {epochs: 3, batch_size: 32}
seeds: [0]
grid:
  - method: [simgcd]
    evaluator: [classifier, ss-kmeans]
  - method: [sptnet]
    method.parent.training.epochs: [3]
    training.epochs: [1]
    evaluator: [classifier, ss-kmeans]
  - method: [frozen]
    evaluator: [ss-kmeans]
