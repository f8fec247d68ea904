"""Running a Program on a GPU: two thin drivers, and the logic that they share."""
