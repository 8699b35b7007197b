"""From checked examples to batches: sampling, loading, workers and scans."""
