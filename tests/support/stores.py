"""Loopback mocks of how other stores, and AWS's sign-in, are documented to behave."""

import http.client
import http.server
import json
import re
import threading
import time
from urllib.parse import parse_qs, urlsplit


def refusal(status, code, message="No."):
    return status, {}, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    @property
    def query(self):
        return parse_qs(urlsplit(self.path).query, keep_blank_values=True)

    @property
    def scope(self):
        """The access key, date, region and service that it was signed with."""
        found = re.search(r"Credential=([^,]*)", self.headers.get("Authorization", ""))
        return found[1].split("/") if found else [None] * 4

    def forward(self):
        connection = http.client.HTTPConnection(self.server.behind)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        connection.request(self.command, self.path, self.body, headers)
        with connection.getresponse() as reply:
            passed = reply.status, {k.lower(): v for k, v in reply.getheaders()}, reply.read()
        connection.close()
        return passed

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, body = self.server.rule(self) or self.forward()
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            if name not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
            self.close_connection |= len(body) < int(headers.get("content-length", 0))

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET


class Front(http.server.ThreadingHTTPServer):
    """Asks `rule` for each request's reply, and without one passes it to a store behind."""

    request_queue_size = 128

    def __init__(self, behind, rule):
        super().__init__(("127.0.0.1", 0), Handler)
        self.behind = urlsplit(behind).netloc
        self.rule = rule
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, *_):
        """A client may hang up."""

    def close(self):
        self.shutdown()
        self.server_close()


def requester_pays(request):
    if request.headers.get("x-amz-request-payer") != "requester":
        return refusal(403, "AccessDenied", "Access Denied")


def r2(request):
    if request.scope[2] not in ("auto", "us-east-1"):
        return refusal(400, "InvalidRegionName")
    status, headers, body = request.forward()
    return status, headers | {"x-amz-bucket-region": "ENAM"}, body


def gcs(request):
    if "delete" in request.query:
        return refusal(501, "NotImplemented")
    if request.command == "PUT" and any("checksum" in name.lower() for name in request.headers):
        return refusal(403, "SignatureDoesNotMatch")


def express(request):
    if "session" in request.query:
        fields = {"SessionToken": "token", "SecretAccessKey": "secret", "AccessKeyId": "session"}
        fields["Expiration"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 300))
        tags = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        reply = f"<CreateSessionResult><Credentials>{tags}</Credentials></CreateSessionResult>"
        return 200, {}, reply.encode()
    if request.headers.get("x-amz-s3session-token") != "token":
        return refusal(403, "AccessDenied", "It has no session.")
    if request.scope[2:4] != ["us-west-2", "s3express"]:
        return refusal(400, "AuthorizationHeaderMalformed")
    if request.query.get("prefix", [""])[0][-1:] not in ("", "/"):
        return refusal(400, "InvalidRequest", "A prefix must end in a delimiter.")


def portal(lifetime):
    """IAM Identity Center's. Each key that it gives names the time at which it expires."""

    def rule(request):
        if request.headers.get("x-amz-sso_bearer_token") != "signed-in":
            return 401, {}, b"{}"
        expiry = int(time.time() + lifetime)
        keys = {"accessKeyId": f"until{expiry}", "secretAccessKey": "secret", "sessionToken": "t"}
        return (
            200,
            {},
            json.dumps({"roleCredentials": keys | {"expiration": expiry * 1000}}).encode(),
        )

    return rule


def until_expiry(request):
    if not (found := re.fullmatch(r"until(\d+)", request.scope[0] or "")):
        return refusal(403, "InvalidAccessKeyId")
    if int(found[1]) < time.time():
        return refusal(400, "ExpiredToken")
