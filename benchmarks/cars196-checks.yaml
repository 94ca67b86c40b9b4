# Why Hyp-SimGCD's features, BIA and LoRA fall below SimGCD in cars196-methods. Planned after its scores.
format: 1
extends: cars196-methods
plugins: [hyp_simgcd_projected.py]
grid:
  - {method: [hyp-simgcd-projected], evaluator: &both [classifier, {name: balanced-ss-kmeans, restarts: 10}]}
  - {method: [simgcd], addons: [[{name: bia, weight: 0.001}]], evaluator: *both}
  - method: [simgcd]
    addons: [[{name: lora, rank: 64, alpha: 64}], [{name: lora, rank: 384, alpha: 384}]]
    evaluator: *both
