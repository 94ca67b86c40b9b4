# Does a GPU train as a CPU does? Run it once as it is, and once with `--gpus-per-trial 0 --set training.precision=float32`.
format: 1
dataset: {name: digits}
backbone: {name: dinov2-vits14, image_size: 56, trained_blocks: 1}
training: {epochs: 20, views: 4}
seeds: [0, 1, 2]
grid:
  method: [frozen, gcd, simgcd, legogcd, selex, cms, hyp-gcd, hyp-simgcd, hyp-selex, debgcd, protogcd]
