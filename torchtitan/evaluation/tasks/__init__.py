"""Downstream tasks. lm-evaluation-harness owns the prompts and metrics; this package supplies the log-likelihoods."""
