"""A run's record in its dump folder, its metrics, its profiles and its HTML report."""
