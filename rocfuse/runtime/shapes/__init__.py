"""From the shapes of a run's inputs to its buffers and launches."""
