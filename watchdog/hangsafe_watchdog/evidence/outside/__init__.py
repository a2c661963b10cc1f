"""What can be seen of any process from /proc and py-spy. It is all sampled, so none of it proves a deadlock."""
