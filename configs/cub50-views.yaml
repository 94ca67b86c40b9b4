# What a token bank of V views, and bf16, cost in accuracy at equal epochs. Sized for a CPU.
format: 1
dataset: {name: cub, root: data/cub, max_classes: 50, known_classes: 25}
backbone: {name: dinov2-vits14, image_size: 112, trained_blocks: 1}
training: {epochs: 15, views: 8, precision: float32}
seeds: [0, 1, 2]
grid:
  - method: [simgcd]
    training.views: [2, 4, 8, 16, live]
    evaluator: [classifier, kmeans]
  - method: [simgcd]    # several times slower on a CPU without bf16: see benchmarks/simulated_bf16.py
    training.precision: [bf16]
    evaluator: [classifier, kmeans]
  - method: [frozen]
    evaluator: [kmeans]
