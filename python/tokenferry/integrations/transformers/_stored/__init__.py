"""The parts of `StoredCache`."""
