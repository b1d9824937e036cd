"""The `measure` stage: image features for cleaning."""
