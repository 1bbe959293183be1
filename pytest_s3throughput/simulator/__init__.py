"""A server that shows a folder through S3's API, at S3's speed.

`server` runs its processes, `connection` paces each reply by the `conditions`, and `api` and
`writes` answer requests from the `buckets`. The moto server shares `counter` and `control`.
"""
