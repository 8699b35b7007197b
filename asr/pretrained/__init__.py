"""Pretrained models in each format, and fine-tuning from them."""
