"""Metric definitions: the settings, update logic and result of each accumulator. They hold no counts."""
