# ConGCD's Table 2: coarse-grained data. Sized for GPUs.
# Unlike the paper's, each baseline has the trained blocks, evaluator and seeds of its ConGCD row.
format: 1
backbone: {name: dino-vitb16, trained_blocks: 2}
evaluator: balanced-ss-kmeans
ffn: {init: slice}    # the paper's equations, on any backbone
seeds: [0, 1, 2]
grid:
  dataset:
    - {name: cifar10, root: data/cifar10}
    - {name: cifar100, root: data/cifar100}
    - {name: imagenet100, root: data/imagenet100}
  method: [frozen, simgcd, legogcd, sptnet, selex]
  ffn.name: [standard, consensus]
