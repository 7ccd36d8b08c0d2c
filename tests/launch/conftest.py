from tests.launch.recovering import trial

__all__ = ["trial"]
