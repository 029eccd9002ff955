"""The fourth step of a request, which builds the model's inputs for the tokens that stay.

`assembly` builds a `PrunedInputs`, which is defined in `pruned_inputs`. `next_turn` adds an answer
and more text to one, and `drawing` shows what it kept.
"""
