"""Real training for a simulated fleet. Only `worker` and `device_data` import torch."""
