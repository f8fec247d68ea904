"""What every layer may use: errors, files and child processes."""
