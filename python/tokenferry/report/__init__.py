"""What `tokenferry report` computes. Its modules are not a Python API, and none imports PyTorch."""
