"""What `tokenferry doctor` finds out and tests. Its modules are not a Python API."""
