"""Measure right answers against the time to the first token, for `tokensieve quality`.

`questions` reads a user's questions and `generated` makes the built-in ones, from the media that
`drawing` draws. `plan` picks the ones to ask, and `run` works through them.
`settings` lists what is compared, `measuring` asks the model and times it, and `scoring` judges
the replies. `progress` holds the results while a run goes on, and `storage` keeps them on disk.
`summary` computes the statistics and the verdict, which `tables` and `plot` show.
"""
