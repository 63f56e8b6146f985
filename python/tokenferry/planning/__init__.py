"""Reads what the planner works on: topologies and counts. Nothing here imports PyTorch."""
