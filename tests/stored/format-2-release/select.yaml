format: 1
dataset: {name: digits, images_per_class: 6}
backbone: {name: tiny, image_size: 16}
method: {name: legogcd, hidden_width: 8, projection_width: 8}
training: {epochs: 2, batch_size: 12, precision: float32}
select: validation
grid:
  training.lr: [0.05, 0.01]
