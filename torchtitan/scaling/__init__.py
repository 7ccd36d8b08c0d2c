"""Fits a scaling law to finished runs, and predicts larger ones. It needs numpy, and no torch.

`table.py` reads a CSV and `trials.py` a sweep's folder, each into the `Runs` of `runs.py`. `fit.py` refuses runs that
do not determine a law, and has `solver.py` find the `Law` of `law.py` for them and for each resample. `prediction.py`
spends a budget, and `plot.py` draws the result.
"""
