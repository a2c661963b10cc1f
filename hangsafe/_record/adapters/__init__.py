"""One file for each library whose waits are recorded. The agent loads it when that library is imported."""
