"""A save and a load as a team would write them, on boto3."""

import io

import boto3
import torch


def split(uri):
    return dict(zip(("Bucket", "Key"), uri.removeprefix("s3://").split("/", 1), strict=True))


def dumps(state):
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


def save(state, uri):
    boto3.client("s3").put_object(**split(uri), Body=dumps(state))


def load(uri):
    data = boto3.client("s3").get_object(**split(uri))["Body"].read()
    return torch.load(io.BytesIO(data), weights_only=False)
