"""The example service, under gunicorn on loopback, answers rightly while its op is replaced."""

import hashlib
import http.client
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from rig import HERE, PATIENCE, wait_until
from test_bad_builds import WRONG_AT_777

WORKERS = 2
# The program that gunicorn preloads. It has used a host of its own before the workers are forked.
PROGRAM = """
import os, hotbay, service
preloaded = hotbay.Host(installed=False)
preloaded.op("acme.scale/1")
def app(request, start):
    return service.app(request, lambda status, headers: start(status, [("Pid", str(os.getpid()))]))
"""


def ask(port, path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    try:
        connection.request("POST" if body else "GET", path, body)
        response = connection.getresponse()
        text = response.read().decode()
        assert response.status == 200, text
        return response.getheader("Pid"), text
    finally:
        connection.close()


def test_a_swap_a_bad_build_and_a_rollback_fail_no_request(site):
    def send_requests():
        while not stop.is_set():
            x = [len(answered) % 1000 + it for it in range(777)]
            pid, text = ask(port, "/scale", json.dumps(x))
            assert json.loads(text) == [3 * it for it in x]
            answered.append(pid)

    def wait_for_every_worker(condition):
        agreeing = set()

        def look():
            assert not any(client.done() and client.exception() for client in clients), clients
            pid, text = ask(port, "/status")
            if condition(next(it for it in json.loads(text)["plugins"] if it["id"] == "acme")):
                agreeing.add(pid)
            return len(agreeing) == WORKERS

        wait_until(look)
        start = len(answered)
        wait_until(lambda: len(set(answered[start + len(clients) :])) == WORKERS or not look())

    def serves(version):
        return lambda plugin: plugin["serving"]["version"] == version

    site.put_acme(0)
    site.config["trial_seconds"] = 60
    (site.root / "program.py").write_text(PROGRAM)
    stop, answered, environment = threading.Event(), [], site.environment()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        port, command = listener.getsockname()[1], [sys.executable, "-m", "gunicorn", "--preload"]
        command += [f"--workers={WORKERS}", "--threads=2", f"--bind=fd://{listener.fileno()}"]
        command += [f"--pythonpath={HERE.parent / 'examples'}", "program:app"]
        server = subprocess.Popen(
            command, cwd=site.root, env=environment, pass_fds=[listener.fileno()]
        )
        try:
            clients = [pool.submit(send_requests) for _ in range(3)]
            wait_for_every_worker(serves("1.0.0"))
            site.put_acme(1)
            sha256 = hashlib.sha256((site.plugins / "libacme.so").read_bytes()).hexdigest()
            wait_for_every_worker(serves("1.1.0"))
            site.put_acme(2, WRONG_AT_777)
            wait_for_every_worker(lambda plugin: (plugin["error"] or {}).get("code") == "disagrees")
            command = [sys.executable, "-m", "hotbay", "quarantine", "add", sha256]
            subprocess.run(command, env=environment, check=True)
            wait_for_every_worker(serves("1.0.0"))
            assert 'hotbay_rollbacks_total{plugin="acme"} 1' in ask(port, "/metrics")[1]
            stop.set()
            assert [client.result() for client in clients] == [None] * 3
        finally:
            stop.set()
            server.terminate()
            assert server.wait(PATIENCE) == 0
