# The comparison of cars50, with the start that follows the paper's Eq. 10.
format: 1
extends: cars50
ffn: {init: fitted}
training: {precision: bf16}
