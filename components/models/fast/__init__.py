"""The `fast` and `fast-gpu` recipes."""
