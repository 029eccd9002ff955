"""How each family of models lays its media out in a prompt. `base` says what one must tell."""
