# Every method that can use a token bank, on 40 training images of each CIFAR-100 class. Sized for a CPU.
format: 1
dataset: {name: table, root: data/cifar100-subset.npz, known_classes: 80, recipe: cifar100}
backbone: {name: dinov2-vits14, image_size: 56, trained_blocks: 1}
evaluator: {restarts: 10}
training: {epochs: 3, views: 2}
method: {coarse_restarts: 10}
seeds: [0, 1, 2]
grid:
  - method: [simgcd, legogcd]
    evaluator: [classifier]
  - method: [frozen, gcd, simgcd, legogcd, selex, cms]
    evaluator: [ss-kmeans, balanced-ss-kmeans, mean-shift-ward]
