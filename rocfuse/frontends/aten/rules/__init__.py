"""How each ATen operator is written in ops of the table."""
