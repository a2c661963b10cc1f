"""Acts on verdicts: stacks, report files, kills and restarts."""
