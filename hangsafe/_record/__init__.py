"""The journal's Python side: its life in a process, the agent, and an adapter for each library. Loads no NumPy."""
