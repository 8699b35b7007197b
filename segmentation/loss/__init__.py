"""The segmentation training loss."""
