"""The device side of emberfl."""
