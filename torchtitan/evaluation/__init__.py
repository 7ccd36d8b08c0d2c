"""Measures a model by held-out loss, downstream tasks and generated text, during training or from a checkpoint."""
