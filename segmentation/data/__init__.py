"""From a data set to checked splits and padded batches."""
