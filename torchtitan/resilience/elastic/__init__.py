"""The launcher of a job that recovers from failures, on torchrun's rendezvous."""
