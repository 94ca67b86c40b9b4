# Six baselines in a setting that needs no dataset download, to extend with a method of your own.
# The runs are far too short to compare the methods.
format: 1
dataset: {name: digits, images_per_class: 40}
backbone: {name: dinov2-vits14, image_size: 56, trained_blocks: 1}
method: {hidden_width: 512, output_width: 4096}
training: {epochs: 10, batch_size: 32, views: 2, lr: 0.01}
seeds: [0, 1, 2]
grid:
  method: [frozen, gcd, simgcd, legogcd, selex, cms]
