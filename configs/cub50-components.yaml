# Which part of ConGCD matters (the paper's Table 4), on CUB's first 50 classes. Sized for a CPU.
format: 1
extends: cub50-baselines
backbone: {trained_blocks: 2}
method: simgcd
ffn: {primitives: {epochs: 100, seed: 0}}    # All seeds share one model of the primitives, to save time.
training: {epochs: 15}
seeds: [0, 1]
grid:
  - ffn.name: [standard, moe, consensus, consensus-no-dominant, consensus-no-contextual, consensus-no-scheduler]
  - method: [frozen]
