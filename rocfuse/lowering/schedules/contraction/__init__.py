"""The one schedule for matrix products and convolutions, on every matrix unit."""
