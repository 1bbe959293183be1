"""Rules that turn what was seen of a loader into findings. docs/causes.md has their limits."""

SATURATED = 0.75
"""Cores or a link that are this busy on average are full for much of the time."""
WASTE = 1.5
"""Fetching this many times what is needed is more than headers, footers and retries explain."""
LARGE_REQUEST = 2 * 10**6
"""From this size on, a request to S3 spends as long on the transfer as on its first byte."""
