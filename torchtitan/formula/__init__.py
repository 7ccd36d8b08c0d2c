"""Predicts a rank's memory and a step's time by formula, and chooses a job's `auto` settings from them."""
