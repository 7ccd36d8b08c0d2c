"""What failures cost a job that recovers from memory."""
