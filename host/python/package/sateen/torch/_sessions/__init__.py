"""Keeps a process's models, optimizers and schedules at the same step as the job's rows."""
