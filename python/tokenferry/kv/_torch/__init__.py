"""The torch back end of a KVStore: the engine decides, and PyTorch moves the bytes."""
