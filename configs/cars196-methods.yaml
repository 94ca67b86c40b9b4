# Every method that can use a token bank, on all of Stanford Cars' training images, cut to their boxes.
format: 1
dataset: {name: cars, root: data/cars-crops}
backbone: {name: dinov2-vits14, image_size: 112, trained_blocks: 1}
training: {epochs: 50, views: 4, precision: float32, backbone_lr_scale: 0.1}
seeds: [0, 1, 2]
grid:
  # Each method with its own evaluator.
  - method: [frozen, simgcd, legogcd, cms, hyp-simgcd, debgcd, protogcd]
  - {method: [gcd, hyp-gcd], evaluator: [{name: ss-kmeans, restarts: 100, iterations: 200}]}
  - {method: [hyp-selex], evaluator: [{name: balanced-ss-kmeans, restarts: 1}]}
  # All with the same evaluator, which is also SelEx's own.
  - method: [frozen, gcd, simgcd, legogcd, selex, cms, hyp-gcd, hyp-simgcd, hyp-selex, debgcd, protogcd]
    evaluator: [&common {name: balanced-ss-kmeans, restarts: 10}]
  - method: [simgcd]
    addons:
      - [bia]
      - [eagc]
      - [{name: eagc, anchor_weight: 0, projection_weight: 0}]
      # EAGC also at its authors' full rates, which do not follow the backbone's.
      - [{name: eagc, reference_lr: 0.02, head_lr_scale: 10, reference_seed: 0}]
      - [{name: eagc, reference_lr: 0.02, head_lr_scale: 10, reference_seed: 0, anchor_weight: 0, projection_weight: 0}]
    evaluator: [classifier, *common]
  # LoRA's adapters also at the papers' learning rate, where they diverge.
  - {method: [simgcd], addons: [[lora]], training.adapter_lr_scale: [0.1, 1], evaluator: [classifier, *common]}
