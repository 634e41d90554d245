"""A read-only model in this process, from a checkpoint or from a running job."""
