"""Notices ranks that hang, die or fall behind. It runs in threads of each rank, under any launcher.

A rank describes itself in a heartbeat (`heartbeat.py`, with `activity.py`). The ranks exchange their heartbeats
(`monitor.py`), and work out from them who has stopped the job (`verdict.py`) or slows it (`stragglers.py`). Before a
stuck job ends, each rank leaves its stacks and its last collectives (`flight_recorder.py`).
"""
