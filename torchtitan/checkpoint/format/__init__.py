"""Our own checkpoint format: writing, committing, verifying and reading."""
