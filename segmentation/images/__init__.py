"""Reading images and masks, and mapping mask values to classes."""
