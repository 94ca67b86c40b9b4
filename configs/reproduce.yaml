# The published baselines at their authors' settings, with the published All and the difference beside each.
# Sized for a GPU. Choose the benchmark with --set dataset.name=cub --set dataset.root=DIR
# The authors trained in float32 on fresh views. --set training.precision=auto is several times faster.
format: 1
recipe: closest    # As `paper`, but a setting that is not published takes its default.
dataset: {name: cifar100, root: data/cifar100}
backbone: dino-vitb16
seeds: [0]
grid:
  method: [frozen, gcd, simgcd, legogcd, selex, cms, hyp-gcd, hyp-simgcd, debgcd, protogcd]
# Left out: sptnet, whose 1,000 epochs cost more than all of these, and hyp-selex, whose code leaked labels.
