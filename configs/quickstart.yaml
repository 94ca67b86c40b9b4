# A tour that needs no dataset download. The runs are far too short to compare the variants.
format: 1
dataset: {name: digits, images_per_class: 60}
backbone: {name: dinov2-vits14, image_size: 56, trained_blocks: 2}
method: {name: simgcd, entropy_weight: 4, hidden_width: 512}
ffn:
  name: consensus
  primitives: {epochs: 30, batch_size: 16, lr: 0.002}
training: {epochs: 4, batch_size: 32, views: 2, lr: 0.005, backbone_lr_scale: 0.1}
seeds: [0]
grid:
  - ffn.name: [standard, moe, consensus, consensus-no-dominant, consensus-no-contextual, consensus-no-scheduler]
  - ffn.K: [4, 8]
  - ffn.r: [0.25, 0.5]
  - ffn.eta: [0.5, 1.0]
  - method: [frozen]
