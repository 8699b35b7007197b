"""The log writers: metrics.jsonl, TensorBoard and Weights & Biases."""
