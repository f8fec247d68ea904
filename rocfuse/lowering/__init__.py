"""From kernel functions to GPU code: formulas, schedules, and binaries."""
