# The number of primitives (the paper's Figure 7), on CUB's first 50 classes. Sized for a CPU.
format: 1
extends: cub50-components
ffn: {init: slice}    # the paper's equations
grid: [{ffn.name: [standard, consensus], ffn.K: [4, 8, 12]}, {method: [frozen]}]
