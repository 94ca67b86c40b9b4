format: 1
plugins: [plugin.py]
dataset: {name: digits, images_per_class: 6}
backbone: {name: tiny, image_size: 16, trained_blocks: 2}
method: {name: simgcd, hidden_width: 8, projection_width: 8}
ffn.primitives: {epochs: 2, decoder_width: 4, slot_width: 4}
ffn.K: 2
training: {epochs: 2, batch_size: 24, precision: float32, lr: 0.05}
grid:
- method: [frozen, simgcd, sptnet, simgcd-ours]
- {method: selex, method.output_width: 16}
- addons: [[lora]]
- {ffn: consensus, ffn.init: [beside, slice]}
