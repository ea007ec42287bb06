"""Python names for users. The code is in `evaluation`."""
