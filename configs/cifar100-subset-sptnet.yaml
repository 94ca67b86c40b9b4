# SPTNet beside its live SimGCD parent, on 40 images of each CIFAR-100 class. Far shorter than published.
format: 1
dataset: {name: table, root: data/cifar100-subset.npz, known_classes: 80, recipe: cifar100}
backbone: {name: dinov2-vits14, image_size: 56, trained_blocks: 1}
training: {epochs: 1, batch_size: 64}
seeds: [0]
grid:
  - method: [simgcd, sptnet]
    evaluator: [classifier, ss-kmeans]
  - method: [frozen]
    evaluator: [ss-kmeans]
