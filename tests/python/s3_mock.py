"""A server that speaks enough of S3 and STS, and that fails on request. tools/test-storage runs real servers."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit
from xml.sax.saxutils import escape

PAGE = 3


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", length=None):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        self.end_headers()
        self.wfile.write(body)
        self.close_connection = bool(length)

    def refuse(self, status, code):
        self.reply(status, f"<Error><Code>{code}</Code><Message>two\nlines</Message></Error>")

    def serve(self):
        mock, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "POST":
            mock.roles.append(dict(parse_qsl(body.decode())))
            fields = f"<AccessKeyId>role{len(mock.roles)}</AccessKeyId><SecretAccessKey>s</SecretAccessKey>"
            return self.reply(200, f"<R><Credentials>{fields}<SessionToken>token</SessionToken></Credentials></R>")
        if url.path == "/agent":
            issued = {"AccessKeyId": self.headers["Authorization"], "SecretAccessKey": "s", "Token": "token"}
            return self.reply(200, json.dumps(issued))
        signer, region = re.search(r"Credential=(.*?)/\d+/(.*?)/s3/", self.headers["Authorization"]).groups()
        mock.signers.add((signer, region, self.headers.get("x-amz-security-token")))
        name = url.path.removeprefix("/bucket/")
        kind = self.command if name else "LIST"
        mock.requests.append(kind)
        fault = "expired" if signer in mock.expired else mock.fault(kind)
        if fault == "hang":
            self.close_connection = mock.closing.wait()
        elif fault == "expired":
            self.refuse(400, "ExpiredToken")
        elif isinstance(fault, tuple):
            self.refuse(*fault)
        elif kind == "LIST":
            self.list(dict(parse_qsl(url.query)))
        elif kind == "PUT":
            mock.files[name] = body
            self.reply(200)
        elif kind == "DELETE":
            mock.files.pop(name, None)
            self.reply(204)
        elif name not in mock.files:
            self.refuse(404, "NoSuchKey")
        else:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            part = mock.files[name][first : last + 1]
            self.reply(206, part[: len(part) // 2], len(part)) if fault == "cut" else self.reply(206, part)

    def list(self, query):
        after = bytes.fromhex(query.get("continuation-token", "+/=")[3:]).decode() or query["start-after"]
        names = sorted(each for each in list(self.server.files) if each.startswith(query.get("prefix", "")))
        page, rest = (later := [each for each in names if each > after])[:PAGE], later[PAGE:]
        body = "".join(f"<Contents><Key>{escape(each)}</Key></Contents>" for each in page)
        body += f"<NextContinuationToken>+/={page[-1].encode().hex()}</NextContinuationToken>" if rest else ""
        self.reply(
            200, f"<ListBucketResult><IsTruncated>{str(bool(rest)).lower()}</IsTruncated>{body}</ListBucketResult>"
        )

    do_GET = do_PUT = do_POST = do_DELETE = serve


class Mock(ThreadingHTTPServer):
    """`fault` takes the kind of a request, and gives None, "hang", "cut", or a status with its code."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.fault, self.closing = f"http://127.0.0.1:{self.server_port}", lambda _: None, threading.Event()
        self.files, self.requests, self.roles, self.signers, self.expired = {}, [], [], set(), set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, *_):
        """A sidecar hangs up on a request that it has given up."""

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()
