"""Directions in activation space: probes, concept vectors and axes, and their disk cache."""
