"""Traces, memory snapshots and other aids to debugging."""
