"""The workdir: checkpoints, the journal, the lock and the logs."""
