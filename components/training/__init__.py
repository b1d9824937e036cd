"""Training: one loop for every model, and its adapter to Ray Train."""
