"""What `--convert-to-host` is made of."""
