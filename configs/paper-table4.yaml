# ConGCD's Table 4, which part matters, on SelEx with its corrected recipe. Sized for GPUs.
# The paper names no base method here, and its scores point to SelEx on DINO.
format: 1
backbone: dino-vitb16
evaluator: balanced-ss-kmeans
ffn: {init: slice}    # the paper's equations, on any backbone
seeds: [0, 1, 2]
grid:
  dataset:
    - {name: cub, root: data/cub}
    - {name: aircraft, root: data/aircraft}
    - {name: cifar10, root: data/cifar10}
    - {name: imagenet100, root: data/imagenet100}
  method: [frozen, selex]
  ffn.name: [standard, moe, consensus, consensus-no-dominant, consensus-no-contextual, consensus-no-scheduler]
