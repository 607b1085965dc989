"""What all layers stand on: their slots, and the checks of each call. It names no feature."""
