"""The parts of PyTorch that model files touch and hangsafe has no need of. `_base/moved.py` gives them their names."""
