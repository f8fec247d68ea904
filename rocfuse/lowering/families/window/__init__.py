"""Depthwise convolutions and pools, in which each thread slides a window over a few results."""
