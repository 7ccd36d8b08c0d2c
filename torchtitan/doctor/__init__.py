"""The checks of `torchtitan doctor`."""
