"""The child process that holds torch and does the work."""
