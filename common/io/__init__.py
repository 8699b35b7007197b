"""Storage, the hub, downloads, caches, the console and errors."""
