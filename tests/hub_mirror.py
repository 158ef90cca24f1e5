"""A mirror of the Hugging Face hub on the loopback interface, which serves files by name and no listings."""

import hashlib
import http.server
import re
import threading
import urllib.parse


class Mirror(http.server.ThreadingHTTPServer):
    """As a plain file server does, it answers a missing file with a bare 404, without the hub's X-Error-Code."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (repository, commit) -> {file name: bytes}
        self.branches = {}  # repository -> the commit that main is at
        self.requests = []  # (method, path)
        # A test's hook, called before each answer. It may return a status and headers to send instead of the file.
        self.intercept = lambda method, name: None
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def publish(self, repository, folder):
        """Moves the main branch to a new commit with the folder's files, and returns that commit."""
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        commit = hashlib.sha1(f"{repository} {len(self.commits)}".encode()).hexdigest()
        self.commits[repository, commit], self.branches[repository] = files, commit
        return commit

    def downloads(self):
        return [path.rpartition("/")[2] for method, path in self.requests if method == "GET"]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        mirror = self.server
        mirror.requests.append((self.command, self.path))
        if not (match := re.fullmatch(r"/(.+?)/resolve/([^/]+)/(.+)", urllib.parse.unquote(self.path))):
            return self.answer(404, {})
        repository, revision, name = match.groups()
        commit = mirror.branches.get(repository) if revision == "main" else revision
        if refusal := mirror.intercept(self.command, name):
            return self.answer(*refusal)
        if (content := mirror.commits.get((repository, commit), {}).get(name)) is None:
            return self.answer(404, {})
        self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content)

    do_HEAD = do_GET

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
