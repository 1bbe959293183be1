"""A process that serves a folder through S3's read API, at S3's speed."""
