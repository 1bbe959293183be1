"""Speed and accuracy targets. Run each as `python -m benchmarks.NAME` on an idle machine."""

import os

os.environ.update(
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
)
