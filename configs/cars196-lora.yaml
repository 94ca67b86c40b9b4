# Chooses the learning rate of LoRA's adapters on DINOv2 from the labelled images of cars196-methods alone.
format: 1
extends: cars196-methods
grid:
  - {method: [simgcd], addons: [[lora]], training.adapter_lr_scale: [1, 0.3, 0.1, 0.03]}
  - {method: [frozen]}
select: {over: [training.adapter_lr_scale], epochs_scale: 4}    # as many steps as on the whole split
