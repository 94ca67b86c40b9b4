# The scheduler's reach, which the paper does not give, on CUB's first 50 classes. Sized for a CPU.
format: 1
extends: cub50-components
ffn: {init: slice}    # the paper's equations
grid: [{ffn.name: [standard, consensus], ffn.eta: [0.0, 0.5, 1.0, 2.0]}, {method: [frozen]}]
