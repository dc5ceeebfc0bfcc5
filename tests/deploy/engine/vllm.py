#!/usr/bin/python3
"""Takes vLLM's place in a pod: it serves with or without a sidecar, holds a lease, and locks a hundred times a second.

/health answers 200. /report says how the cache has done, and /reset starts the measure of the longest wait anew.
"""

import http.server
import json
import os
import signal
import threading
import time

import kvside

PAYLOAD = os.urandom(1 << 20)
report = {"hits": 0, "checks": 0, "longest_wait_s": 0.0, "is_view_intact": None}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(report).encode())
        if self.path == "/reset":
            report["longest_wait_s"] = 0.0

    def log_message(self, *_):
        pass


def use_cache():
    client = kvside.connect()
    space, keys = client.namespace("engine"), [os.urandom(16)]
    client.put(space, keys, [PAYLOAD])
    held = client.lock(space, keys)
    held.wait()
    view, last_hit = held.view(0), time.monotonic()
    while True:
        try:
            with client.lock(space, keys) as lease:
                if lease.wait().hits == 1:
                    report["longest_wait_s"] = max(report["longest_wait_s"], time.monotonic() - last_hit)
                    report["hits"] += 1
                    last_hit = time.monotonic()
        except kvside.Error as error:
            print(error, flush=True)
        report["is_view_intact"] = bytes(view) == PAYLOAD and report["is_view_intact"] is not False
        report["checks"] += 1
        time.sleep(0.01)


signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
threading.Thread(target=http.server.HTTPServer(("", 8000), Handler).serve_forever, daemon=True).start()
while True:
    try:
        use_cache()
    except kvside.Error as error:
        print(error, flush=True)
        time.sleep(0.2)
