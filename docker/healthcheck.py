"""Exits with 0 if the server in this container is ready."""

import http.client
import os
import ssl
import sys

port = int(os.environ.get("EINQUERY_PORT") or 8000)
if os.environ.get("EINQUERY_TLS_CERT"):
    # The certificate names the public host, not loopback, and the probe sends nothing secret.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=4, context=context)
else:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=4)

try:
    connection.request("GET", "/readyz")
    status = connection.getresponse().status
except OSError as error:
    sys.exit(f"no answer: {error}")
sys.exit(0 if status == 200 else f"not ready: HTTP {status}")
