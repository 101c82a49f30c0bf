"""An nginx reverse proxy in front of a test server."""

import os
import shutil
from contextlib import contextmanager

import pytest

from tests.deployment.processes import find_free_port, start_http_process
from tests.support import REPOSITORY_ROOT

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
requires_nginx = pytest.mark.skipif(NGINX is None, reason="nginx is not installed")


@contextmanager
def start_proxy(
    server, directory, *, strips_prefix=True, minimal_config=False, extra_directives=""
):
    """Start nginx as a reverse proxy for `server` under /knn/, and yield an HTTP client for it.

    With `minimal_config`, an HTTP/1.0 `proxy_pass` without forwarding headers replaces
    deploy/nginx.conf. `extra_directives` is added to the `server` block.
    """
    port = find_free_port()
    # nginx strips the location's prefix only if the proxy_pass URL has a path.
    upstream = f"{server.url}/" if strips_prefix else server.url
    if minimal_config:
        location = f"location /knn/ {{ proxy_pass {upstream}; proxy_http_version 1.0; }}"
    else:
        example_config = (REPOSITORY_ROOT / "deploy/nginx.conf").read_text()
        location = example_config.replace("http://127.0.0.1:8000/", upstream)
    buffers = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    (directory / "nginx.conf").write_text(
        f"""daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {" ".join(f"{name}_temp_path {name};" for name in buffers)}
            server {{ listen 127.0.0.1:{port}; root {directory}; {extra_directives}
                {location}
            }}
        }}"""
    )
    command = [NGINX, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
    with start_http_process(command, port) as nginx:
        yield nginx.client
