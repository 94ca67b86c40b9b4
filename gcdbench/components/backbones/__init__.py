"""Pretrained vision transformers."""
