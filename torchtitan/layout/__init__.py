"""How a job is divided: degrees, the batch, and pipeline stages and schedules. It imports no torch."""
