"""IoU, the Cityscapes scores and the report's examples."""
