"""Where objects live, and how to reach them. Holds no credentials."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from ..model.errors import SettingError
from ..model.redaction import conceal, redact


@dataclass(frozen=True)
class Location:
    bucket: str
    prefix: str = ""
    """Empty, or ends in a slash."""
    region: str = "us-east-1"
    endpoint_url: str | None = field(default=None, repr=False)  # its path may be a token
    profile: str | None = None
    unsigned: bool = False

    @property
    def uri(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}"

    def under(self, folder: str) -> Location:
        return replace(self, prefix=self.prefix + as_folder(folder))


def as_folder(prefix: str) -> str:
    """End the prefix in a slash, so that 'train' does not take in 'train2/'."""
    prefix = prefix.strip("/")
    return f"{prefix}/" if prefix else ""


def is_s3_uri(text: str | None) -> bool:
    return text is not None and text.lower().startswith(("s3://", "s3a://"))


def split_uri(text: str) -> tuple[str, str]:
    """The bucket and the rest of 's3://bucket/rest' or 'bucket/rest'."""
    bucket, _, rest = (text.partition("://")[2] if is_s3_uri(text) else text).partition("/")
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{1,254}", bucket):
        conceal(text)
        if "@" in text and re.search("[:@]", bucket):
            raise SettingError("the address holds credentials; write 's3://my-bucket/path/'")
        raise SettingError(
            f"{redact(text)!r} names no bucket; write 'my-bucket' or 's3://my-bucket/path/'"
        )
    if re.search(r"(?i)[?&](X-Amz-[\w-]+|Signature|AWSAccessKeyId)=", rest):
        raise SettingError(f"the address in s3://{bucket} is presigned; drop its query")
    return bucket, rest
