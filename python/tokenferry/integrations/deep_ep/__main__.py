"""Prints the folder for PYTHONPATH, for programs in which nobody can call `install`."""

from tokenferry.integrations.deep_ep._install import FOLDER

print(FOLDER)
