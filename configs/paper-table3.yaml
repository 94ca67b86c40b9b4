# ConGCD's Table 3: the number of classes, estimated by CMS. Sized for GPUs.
# The estimate reads labelled training images only, where CMS's authors read the test split.
format: 1
backbone: {name: dino-vitb16, trained_blocks: 2}
evaluator: mean-shift-ward
num_classes: estimate
estimator: cms
ffn: {init: slice}    # the paper's equations, on any backbone
seeds: [0, 1, 2]
grid:
  dataset:
    - {name: cifar100, root: data/cifar100}
    - {name: imagenet100, root: data/imagenet100}
    - {name: cub, root: data/cub}
    - {name: cars, root: data/cars}
  method: [frozen, cms]
  ffn.name: [standard, consensus]
