"""The `align` stage and command."""
