"""AWS's study of loading training data from S3, as tests.

pytest --pyargs pytest_s3throughput.study -m throughput
"""
