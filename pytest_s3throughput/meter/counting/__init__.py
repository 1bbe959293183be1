"""How many samples a batch holds, and how sure that is. Imports no torch or numpy.

`fields` lists the ways to read a count off a batch, `choice` weighs them against each other and
against what `loaders` finds, and `counter` applies the outcome to every batch of an epoch.
"""
