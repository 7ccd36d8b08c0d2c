"""What `gpu_check.sh` runs. It imports only the standard library, since it may have to install the rest."""
