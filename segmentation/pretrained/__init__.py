"""Pretrained weights in each format, and fine-tuning from them."""
