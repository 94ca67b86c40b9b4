# Continual GCD on a quarter of CIFAR-100's images: Happy, its ablations and two baselines. Sized for a CPU.
format: 1
dataset: {name: cifar100, root: data/cifar100}
continual: {stages: 5, order_seed: 0, data_fraction: 0.24, epochs: 15}
backbone: {name: dinov2-vits14, image_size: 56, trained_blocks: 1}
method: {hidden_width: 256, projection_width: 128}
training: {epochs: 30, views: 4, precision: bf16}
seeds: [0, 1, 2]
baseline: {method: simgcd}
grid:
  - method: [frozen, simgcd, happy]
  # Without each of the four parts in turn.
  - {method: happy, method.group_entropy_weight: 0}
  - {method: happy, method.kmeans_start: false}
  - {method: happy, method.replay_weight: 0}
  - {method: happy, method.feature_distillation_weight: 0}
  # Without both parts that find new classes, and without both that keep old ones, as in the paper's Table 5.
  - {method: happy, method.group_entropy_weight: 0, method.kmeans_start: false}
  - {method: happy, method.replay_weight: 0, method.feature_distillation_weight: 0}
