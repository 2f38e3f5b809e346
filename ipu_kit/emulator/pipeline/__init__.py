"""A pipeline as PopART's compiler builds it: both passes, copies between IPUs, and stashes.

Nothing here is run. It exists because what the compiler refuses depends on these operators, which no model shows.
"""
