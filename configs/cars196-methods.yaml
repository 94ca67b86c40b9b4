# Every method that can use a token bank, on all of Stanford Cars' training images, cut to their boxes.
format: 1
dataset: {name: cars, root: data/cars-crops}
backbone: {name: dinov2-vits14, image_size: 112, trained_blocks: 1}
training: {epochs: 50, views: 4, precision: float32}
seeds: [0, 1, 2]
grid:    # Each method with its own evaluator, and then all with the same one.
  - method: &methods [frozen, gcd, simgcd, legogcd, selex, cms, hyp-gcd, hyp-simgcd, hyp-selex, debgcd, protogcd]
  - method: *methods
    evaluator: &common [{name: balanced-ss-kmeans, restarts: 10}]
  - method: [simgcd]
    addons: &addons [[bia], [eagc], [{name: eagc, anchor_weight: 0, projection_weight: 0}], [lora]]
  - {method: [simgcd], addons: *addons, evaluator: *common}
  # LoRA's adapters at the papers' learning rate, where they diverge.
  - {method: [simgcd], addons: [[lora]], training.adapter_lr_scale: [1]}
  - {method: [simgcd], addons: [[lora]], training.adapter_lr_scale: [1], evaluator: *common}
