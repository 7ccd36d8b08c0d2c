"""Divides a job into degrees, batches, phases, and pipeline stages and schedules. It imports no torch."""
