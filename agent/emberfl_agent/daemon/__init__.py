"""The small process that always runs: it checks in, moves bytes and supervises the trainer."""
