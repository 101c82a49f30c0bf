"""A private PostgreSQL server for tests. It listens only on a socket in its own directory."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from tests.support import wait_until

PASSWORD = "s3cret-passw0rd"


def find_postgres_directory():
    """Return the directory of the PostgreSQL server's programs, or None if it is not installed."""
    debian_directories = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    search_path = os.pathsep.join([*map(str, debian_directories), os.environ["PATH"]])
    initdb = shutil.which("initdb", path=search_path)
    return Path(initdb).resolve().parent if initdb else None


class PostgresServer:
    def __init__(self, directory):
        self._directory, self._bin_directory = directory, find_postgres_directory()
        self._database_numbers = itertools.count()
        self._process_options = {"cwd": directory, "stdout": subprocess.DEVNULL}
        password_file = directory / "password"
        password_file.write_text(PASSWORD)
        if os.geteuid() == 0:  # PostgreSQL does not run as root.
            account = pwd.getpwnam("nobody")
            for path in directory, password_file:
                os.chown(path, account.pw_uid, account.pw_gid)
            self._process_options |= {
                "user": account.pw_uid,
                "group": account.pw_gid,
                "extra_groups": [],
            }
        options = ["-U", "knnserve", "-A", "scram-sha-256", "-E", "UTF8", "--locale=C", "--no-sync"]
        command = [self._bin_directory / "initdb", *options, "--pwfile", password_file, "data"]
        subprocess.run(command, check=True, **self._process_options)

    def build_url(self, database):
        return f"postgresql://knnserve:{PASSWORD}@/{database}?host={self._directory}"

    def create_database(self):
        """Return the URL of a new, empty database."""
        name = f"rows{next(self._database_numbers)}"
        with psycopg.connect(self.build_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.build_url(name)

    def start(self):
        options = ["-D", "data", "-k", self._directory, "-c", "listen_addresses="]
        self._process = subprocess.Popen(
            [self._bin_directory / "postgres", *options],
            stderr=subprocess.DEVNULL,
            **self._process_options,
        )
        wait_until(self._is_accepting_connections)

    def _is_accepting_connections(self):
        assert self._process.poll() is None, f"postgres exited with {self._process.returncode}"
        try:
            psycopg.connect(self.build_url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True

    def stop(self):
        """Stop without a checkpoint, so that the next start performs crash recovery."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(60)

    @contextmanager
    def suspend_processes(self):
        """Make the server hang: its connections stay open, and nothing responds."""
        parent = psutil.Process(self._process.pid)
        parent.suspend()
        children = parent.children()
        try:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.suspend()
            yield
        finally:
            for process in parent, *children:
                with suppress(psutil.NoSuchProcess):
                    process.resume()


@contextmanager
def start_postgres():
    # pytest's temporary directory is too long for a socket path, and closed to other users.
    with tempfile.TemporaryDirectory(prefix="postgres-") as directory:
        server = PostgresServer(Path(directory))
        server.start()
        try:
            yield server
        finally:
            server.stop()
