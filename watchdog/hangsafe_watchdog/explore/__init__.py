"""Finds a rare hang by running a program under many schedules, and replays it. See docs/internals/explore.md."""
