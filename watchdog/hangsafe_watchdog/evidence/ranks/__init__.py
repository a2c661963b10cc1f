"""What a watcher needs besides the journals to see a whole job: ended and unjoined ranks, and other hosts."""
