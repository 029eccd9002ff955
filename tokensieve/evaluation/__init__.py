"""Run a real model on real media, for the commands `prune` and `quality`.

`media` reads photos and videos, and `vlm` loads a model and prepares its inputs. `request` answers
one question, and is the only timer of the first token. `comparison` does that with and without
pruning for `prune`, and `quality` does it for many questions and settings.
"""
