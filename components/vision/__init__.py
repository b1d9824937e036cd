"""Face detection, alignment, embedding and age estimation."""
