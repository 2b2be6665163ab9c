"""Measurements. Engines take turns within each round, and figures are medians over rounds."""
