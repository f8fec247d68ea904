"""Recurrent ops: one launch with the weights in registers, or one kernel launched at each step."""
