"""Schedules: how a kernel's formulas are divided among workgroups and threads."""
