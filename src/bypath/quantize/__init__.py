"""Calibrated weights of 4 to 6 bits, made a layer at a time."""
