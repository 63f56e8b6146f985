"""What `tokenferry run` does. Its modules are not a Python API."""
