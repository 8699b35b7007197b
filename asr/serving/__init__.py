"""The server of `asr.serve`. `server.py` runs it, and `service.py` is what its three protocols share."""
