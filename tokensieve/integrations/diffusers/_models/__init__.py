"""What is known of a transformer before any request.

`families` describes each kind, `signals` gets TeaCache's signal from it, and `fit` refuses a cache
that cannot work on it.
"""
