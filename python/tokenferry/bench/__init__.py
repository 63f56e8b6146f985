"""What `tokenferry bench` measures. These modules are not a Python API."""
