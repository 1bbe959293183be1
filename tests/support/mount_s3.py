"""Stands in for mount-s3: takes only flags that Mountpoint 1.23 has, and mounts through rclone."""

import argparse
import os
import sys

parser = argparse.ArgumentParser(prog="mount-s3", allow_abbrev=False)
parser.add_argument("--version", action="version", version="mount-s3 stand-in")
parser.add_argument("bucket")
parser.add_argument("directory")
parser.add_argument("--foreground", action="store_true", required=True)
rights = parser.add_mutually_exclusive_group(required=True)
rights.add_argument("--read-only", action="store_true")
rights.add_argument("--allow-overwrite", action="store_true")
parser.add_argument("--allow-delete", action="store_true")
parser.add_argument("--metadata-ttl", choices=["indefinite"], required=True)
parser.add_argument("--region", required=True)
parser.add_argument("--endpoint-url", required=True)
parser.add_argument("--force-path-style", action="store_true", required=True)
parser.add_argument("--prefix", default="")
parser.add_argument("--no-sign-request", action="store_true")
parser.add_argument("--profile")
parser.add_argument("--cache")
parser.add_argument("--max-cache-size", type=int)
parser.add_argument("--max-threads", type=int)
parser.add_argument("--requester-pays", action="store_true")
arguments, unknown = parser.parse_known_args()
if unknown:
    parser.error(f"unexpected argument '{unknown[0]}' found")
if arguments.prefix and not arguments.prefix.endswith("/"):
    parser.error("prefix must end in '/'")
if arguments.max_cache_size and not arguments.cache:
    parser.error("--max-cache-size requires --cache")
if arguments.cache and os.listdir(arguments.cache):
    parser.error("the cache is not fresh")

command = ["rclone", "mount", f":s3:{arguments.bucket}/{arguments.prefix}", arguments.directory]
command += ["--config=", "--dir-cache-time=1000h", "--no-modtime", "--no-checksum"]
command += ["--read-only" if arguments.read_only else "--s3-no-check-bucket"]
command += ["--s3-provider=Other", f"--s3-endpoint={arguments.endpoint_url}"]
command += [f"--s3-region={arguments.region}", "--use-server-modtime"]
if not arguments.no_sign_request:
    command.append("--s3-env-auth")
if arguments.requester_pays:
    command.append("--s3-requester-pays")
if arguments.cache:
    command += ["--vfs-cache-mode=full", f"--cache-dir={arguments.cache}"]
os.environ.pop("AWS_CA_BUNDLE", None)  # rclone 1.60 cannot start with it
print("mounting with", *sys.argv[1:], flush=True)
os.execvp("rclone", command)
