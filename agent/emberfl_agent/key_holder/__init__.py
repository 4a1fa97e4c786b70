"""What an agent that joined with --key-holder keeps and computes."""
