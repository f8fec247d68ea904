"""What a Program holds, and how its file is written, read and checked."""
