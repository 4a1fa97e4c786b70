"""A Flower app. It runs in Flower's environment, so it imports nothing of emberfl."""
