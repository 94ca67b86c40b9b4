format: 1
ffn.primitives.epochs: 2
ffn.primitives.decoder_width: 4
method.hidden_width: 8
method.projection_width: 8
dataset.name: digits
dataset.images_per_class: 8
backbone.name: tiny
backbone.image_size: 16
backbone.trained_blocks: 2
method.name: simgcd
training.epochs: 2
training.batch_size: 24
training.views: 2
training.precision: float32
training.lr: 0.05
ffn.name: consensus
ffn.K: 2
ffn.primitives.slot_width: 4
evaluator.name: ss-kmeans
grid:
- {}
- training.lr: 1e+30
- seeds: 1
