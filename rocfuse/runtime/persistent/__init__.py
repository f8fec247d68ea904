"""Launches in a row as the phases of one persistent kernel."""
