# Happy and two baselines at full size, with the settings of Happy's authors. They publish a mean All of 69.0
# for it, with epochs that test labels chose. This config has not been run.
format: 1
dataset: {name: cifar100, root: data/cifar100}
continual: {stages: 5, order_seed: 0}
backbone: dino-vitb16
recipe: paper
seeds: [0, 1, 2]
grid:
  method: [frozen, simgcd, happy]
