"""Lends boto's sign-in to the connector and Mountpoint, which know no SSO.

Their runtime does know `credential_process`, which boto tries only after SSO. So a copy of the
user's configuration in which each SSO profile also names this module serves both, and renews.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

import botocore.session

_SIGN_INS = {"sso_role_name", "login_session"}
_METHODS = ("sso", "login", "assume-role")
_PROFILE = re.compile(r"""(?m)^\[\s*(?:profile\s+["']?([^]"']+?)["']?|(default))\s*\].*$""")


def config_with_process(session: Any) -> str | None:
    """None if the session's credentials need no help."""
    if getattr(session.get_credentials(), "method", None) not in _METHODS:
        return None
    core = botocore.session.Session()
    lacking = {
        name
        for name, profile in core.full_config["profiles"].items()
        if profile.keys() & _SIGN_INS and "credential_process" not in profile
    }
    path = Path(os.path.expandvars(core.get_config_variable("config_file"))).expanduser()
    if not (lacking and path.is_file()):
        return None

    def extended(header: re.Match[str]) -> str:
        name = header[1] or header[2]
        command = shlex.join([sys.executable, "-m", __name__, name])
        return header[0] + f"\ncredential_process = {command}" * (name in lacking)

    return _PROFILE.sub(extended, path.read_text())


def main(profile: str) -> None:
    session = botocore.session.Session(profile=profile)
    session.get_component("credential_provider").remove("custom-process")
    credentials: Any = session.get_credentials()
    keys = credentials.get_frozen_credentials()
    # botocore renews what has under ten minutes left, unless the issuer gives no more than that.
    lasts = next((n for n in (3600, 600, 60, 10) if not credentials.refresh_needed(n)), 1)
    expiry = datetime.now(timezone.utc) + timedelta(seconds=lasts)
    document = {"AccessKeyId": keys.access_key, "SecretAccessKey": keys.secret_key}
    document |= {"SessionToken": keys.token, "Expiration": f"{expiry:%Y-%m-%dT%H:%M:%SZ}"}
    print(json.dumps({"Version": 1, **document}))


if __name__ == "__main__":
    main(sys.argv[1])
