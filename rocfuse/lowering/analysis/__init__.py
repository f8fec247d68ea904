"""What a kernel computes and how it walks memory, before any schedule is chosen."""
