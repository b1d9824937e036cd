"""Deciding which photos to drop, and why."""
