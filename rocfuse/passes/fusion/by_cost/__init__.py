"""The graph planner, which fuses by modelled time saved."""
