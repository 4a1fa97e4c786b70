"""Real training for a simulated fleet. Only `worker` imports torch."""
