# ConGCD's Table 4 with the settings that the paper states: two blocks, lambda and alpha. Sized for GPUs.
# The rest is SelEx's corrected recipe. The paper's scores predate that correction, and are no targets.
format: 1
backbone: {name: dino-vitb16, trained_blocks: 2}
method: {name: selex, supervised_weight: 0.35}
evaluator: balanced-ss-kmeans
ffn: {init: slice}    # the paper's equations, on any backbone
seeds: [0, 1, 2]
grid:
  - dataset:
      - {name: cub, root: data/cub}
      - {name: aircraft, root: data/aircraft}
    method: [frozen, {name: selex, smoothing: 0.5}]
    ffn.name: &variants
      [standard, moe, consensus, consensus-no-dominant, consensus-no-contextual, consensus-no-scheduler]
  - dataset:
      - {name: cifar10, root: data/cifar10}
      - {name: imagenet100, root: data/imagenet100}
    method: [frozen, {name: selex, smoothing: 0.1}]
    ffn.name: *variants
