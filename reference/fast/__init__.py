"""The references tuned for CPUs, which serve `backend="auto"` off a GPU. Parity checks them."""
