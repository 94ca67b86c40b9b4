# ConGCD's Table 1: fine-grained data. Sized for GPUs.
# Unlike the paper's, each baseline has the trained blocks, evaluator and seeds of its ConGCD row.
format: 1
backbone: {name: dino-vitb16, trained_blocks: 2}
evaluator: balanced-ss-kmeans
ffn: {init: slice}    # the paper's equations, on any backbone
seeds: [0, 1, 2]
grid:
  - dataset: &datasets
      - {name: cub, root: data/cub}
      - {name: aircraft, root: data/aircraft}
      - {name: cars, root: data/cars}
    method: [frozen, simgcd, legogcd, sptnet, selex]
    ffn.name: [standard, consensus]
  # The paper does not say whether its DINOv2 has registers. SelEx's has: dinov2-vitb14-reg.
  - dataset: *datasets
    backbone: [dinov2-vitb14]
    method: [frozen, selex]
    ffn.name: [standard, consensus]
