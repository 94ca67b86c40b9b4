format: 1
dataset: {name: digits, images_per_class: 12}
backbone: {name: tiny, image_size: 16}
method: {name: simgcd, hidden_width: 8, projection_width: 8}
training: {epochs: 2, batch_size: 12, views: 2, precision: float32}
search:
  samples: 2
  space:
    training.lr: {uniform: [0.01, 0.3]}
