"""The ops of hip-ep that have no row in the op table."""
