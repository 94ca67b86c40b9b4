# ConGCD's Figure 7: accuracy against the number of primitives. Sized for GPUs.
# SelEx on DINO and CUB is our reading, as for Table 4.
format: 1
dataset: {name: cub, root: data/cub}
backbone: {name: dino-vitb16, trained_blocks: 2}
evaluator: balanced-ss-kmeans
ffn: {init: slice}    # the paper's equations, on any backbone
seeds: [0, 1, 2]
grid:
  method: [frozen, selex]
  ffn.name: [standard, consensus]
  ffn.K: [4, 5, 6, 7, 8, 9, 10, 11, 12]
