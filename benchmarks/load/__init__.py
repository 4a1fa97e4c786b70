"""A load generator: thousands of devices that speak the real protocol, and train nothing."""
