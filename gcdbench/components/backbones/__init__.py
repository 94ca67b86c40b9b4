"""The built-in backbones, which are pretrained vision transformers."""
