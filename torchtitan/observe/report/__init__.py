"""The HTML page of `torchtitan report`."""
