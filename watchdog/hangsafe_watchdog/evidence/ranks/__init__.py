"""The exchange with the watchers on a job's other hosts."""
