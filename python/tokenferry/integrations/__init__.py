"""Adapters to frameworks. Each imports its framework, so none is imported from here."""
