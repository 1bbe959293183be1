"""`s3throughput history`: the commits at which a loader's speed changed.

`commits` lists the range, `search` chooses which pairs to compare, `comparisons` compares a pair,
and `wording` describes what was found.
"""
