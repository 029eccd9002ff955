"""Readable PyTorch definitions, one module per algorithm. They assume valid arguments."""
