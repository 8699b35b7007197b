"""The flags that the segmentation commands share."""
