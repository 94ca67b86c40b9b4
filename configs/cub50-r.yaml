# The threshold's rank, which the paper does not give, on CUB's first 50 classes. Sized for a CPU.
format: 1
extends: cub50-components
ffn: {init: slice}    # the paper's equations
grid: [{ffn.name: [standard, consensus], ffn.r: [0.25, 0.5, 0.75]}, {method: [frozen]}]
