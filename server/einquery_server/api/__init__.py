"""HTTP and Flight: protocols, and nothing else."""
