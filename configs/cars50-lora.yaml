# Chooses the learning rate of LoRA's adapters on two blocks of DINOv2, as cars196-lora does for one.
format: 1
extends: cars50
seeds: [0, 1, 2]
grid:
  - {addons: [[lora]], training.adapter_lr_scale: [0.003, 0.01, 0.03, 0.1, 0.3, 1]}
  - {method: [frozen]}
select: {over: [training.adapter_lr_scale], epochs_scale: 4}    # as many steps as on the whole split
