from tests.resilience.recovering import trial

__all__ = ["trial"]
