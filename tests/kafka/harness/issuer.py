"""An issuer of tokens on loopback. It gives any client a token for the user `ann`, signed with RS256."""

import base64
import json
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_LIFETIME = 3600


def _base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _openssl(*words: str | Path, given: bytes = b"") -> bytes:
    return subprocess.run(["openssl", *words], input=given, capture_output=True, check=True).stdout


def _token(key: Path) -> str:
    now = int(time.time())
    claims = {"iss": "shop", "aud": "kafka", "sub": "ann", "iat": now, "exp": now + _LIFETIME}
    signed = ".".join(_base64(json.dumps(part).encode()) for part in ({"alg": "RS256", "kid": "1"}, claims))
    return f"{signed}.{_base64(_openssl('dgst', '-sha256', '-sign', key, given=signed.encode()))}"


@contextmanager
def running_issuer(directory: Path) -> Iterator[str]:
    """Yields the URL. A GET of it returns the JWKS, and a POST returns a token."""
    key = directory / "issuer.key"
    _openssl("genrsa", "-out", key, "2048")
    modulus = _openssl("rsa", "-in", key, "-noout", "-modulus").decode().partition("=")[2]
    public = {"kty": "RSA", "kid": "1", "use": "sig", "n": _base64(bytes.fromhex(modulus)), "e": "AQAB"}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._reply({"keys": [public]})

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            self._reply({"access_token": _token(key), "token_type": "Bearer", "expires_in": _LIFETIME})

        def _reply(self, body: object) -> None:
            text = json.dumps(body).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
