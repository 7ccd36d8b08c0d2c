"""Measures a rank's memory and traffic by running its real step on tensors that hold no data."""
