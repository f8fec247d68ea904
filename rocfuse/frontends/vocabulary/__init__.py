"""What the front ends write their rules in: tensors that fold themselves, and ops on them."""
