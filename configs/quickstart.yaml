# A tour that needs no dataset download. One seed shows that training helps, but cannot rank the variants.
# The learning rates won a validation on the labelled images. The rest is sized for five minutes on two cores.
format: 1
dataset: digits
backbone: {name: dinov2-vits14, image_size: 42, trained_blocks: 2}
method: {name: simgcd, entropy_weight: 2, hidden_width: 512}
ffn:
  name: consensus
  primitives: {epochs: 15, batch_size: 16, lr: 0.002}
training: {epochs: 3, batch_size: 32, views: 2, lr: 0.005, backbone_lr_scale: 0.1}
seeds: [0]
grid:
  - ffn.name: [standard, moe, consensus, consensus-no-dominant, consensus-no-contextual, consensus-no-scheduler]
  - ffn.K: [4, 8]
  - ffn.r: [0.25, 0.5]
  - ffn.eta: [0.5, 1.0]
  - method: [frozen]
