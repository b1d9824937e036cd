"""Scoring generators: age, identity and image-quality metrics, reports and comparisons."""
