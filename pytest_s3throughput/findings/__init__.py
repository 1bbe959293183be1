"""Rules that turn what was seen of a loader into findings. docs/causes.md has their limits."""
