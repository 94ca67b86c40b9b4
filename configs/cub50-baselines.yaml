# SimGCD with one trained block against frozen features, on CUB's first 50 classes. Sized for a CPU.
format: 1
dataset: {name: cub, root: data/cub, max_classes: 50, known_classes: 25}
backbone: {name: dinov2-vits14, image_size: 112, trained_blocks: 1}
training: {epochs: 50, views: 8}
seeds: [0, 1, 2]
grid:
  - method: [simgcd]
    evaluator: [classifier, kmeans, ss-kmeans]
    seeds: [0]
  - method: [frozen]
    evaluator: [kmeans, ss-kmeans]
