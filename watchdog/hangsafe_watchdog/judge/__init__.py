"""Follows a job: facts go in, and its incidents and state come out."""
