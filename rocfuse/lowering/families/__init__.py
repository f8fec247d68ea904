"""The kinds of kernel. Each divides its work among workgroups and threads in its own way."""
