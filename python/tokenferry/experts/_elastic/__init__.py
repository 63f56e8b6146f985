"""What lets an `ExpertGroup` go on without a rank. See docs/reference/architecture.md."""
