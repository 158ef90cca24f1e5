"""The signatures and passwords in URLs are used, and never stored or shown."""

import base64
import logging
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from test_run_identity import edit_config, go_on
from tiny import column, read_records, run

from meshlm.configs.loading import load_config, save_config
from meshlm.errors import UserError, without_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://host/f.jsonl?X-Amz-Signature=a%2Fb&x=1", "https://host/f.jsonl"),
        ("HTTP://user:p@ss@host:80/f#token", "HTTP://host:80/f"),
        ("s3://key:se/cret@bucket/f", "s3://bucket/f"),
        ("is {'source': 'https://u:p@h/f?s=1'}; or https://h/g?s=2.", "is {'source': 'https://h/f'}; or https://h/g."),
        ("https://h/f?s=1, line 3: why?", "https://h/f, line 3: why?"),
        ("https://h:8080/f?by=a@b.org", "https://h:8080/f"),
        ("gs://bucket/run@best gs://bucket/part-?.jsonl http://[::1]:80/a@b https://h:1/a@b", None),
    ],
)
def test_urls_lose_their_queries_and_passwords(text, shown):
    assert without_secrets(text) == (shown or text)


@pytest.fixture
def server(pairs):
    """Yields the address of a server that has the pairs for user:hush@ with any signature but an expired one."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            allowed = self.headers["Authorization"] == f"Basic {base64.b64encode(b'user:hush').decode()}"
            body = pairs.read_bytes() if allowed and "?sig=" in self.path and "expired" not in self.path else b""
            self.send_response(200 if body else 403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_errors_show_no_secret(server):
    assert len(read_records(f"http://user:hush@{server}/f.jsonl?sig=a b")) == 14
    for url, message in {
        f"http://user:hush@{server}/f.jsonl?sig=expired-hush": "may have expired",
        f"http://user:hush@{server}/f.pdf?sig=hush hush": "unknown format",
        f"ftp://user:hush@{server}/f.jsonl": "only gs://",
    }.items():
        with pytest.raises(UserError, match=message) as caught:
            read_records(url)
        assert "hush" not in "".join(traceback.format_exception(caught.value))
    with pytest.raises(UserError) as caught:
        load_config(overrides={"data.mixture": f'[{{"source": "http://{server}/f.jsonl?sig=hush"'})
    assert "hush" not in str(caught.value)


def test_a_renewed_link_in_a_mixture_resumes_also_a_run_of_the_release(llama, tmp_path):
    def mixture(signature):
        return [{"source": f"https://user:hush@127.0.0.1/f.jsonl?sig={signature}"}]

    go_on(folder := tmp_path / "run", llama, **{"data.mixture": mixture("hush-1")})
    (folder / "metrics.jsonl").write_text('{"step": 1}\n')
    edit_config(folder, lambda config: config["data"].update(mixture=mixture("hush-1")))
    go_on(folder, llama, **{"data.mixture": mixture("hush-2")})
    save_config(load_config(overrides={"data.mixture": mixture("hush-3")}), tmp_path / "saved.json")
    assert "hush" not in (folder / "config.json").read_text() + (tmp_path / "saved.json").read_text()


@pytest.mark.slow
def test_a_run_on_signed_links_stores_and_logs_no_secret_and_resumes(settings, server, tmp_path, caplog, capsys):
    caplog.set_level(logging.INFO, "meshlm")
    for steps in (1, 2):
        url = f"http://user:hush@{server}/f.jsonl?sig=hush-{steps}"
        lines = run(settings | {"data.train": url, "data.eval": url, "train.steps": steps, "checkpoint.last": True})
    assert column(lines, "step").tolist() == [1, 2] and "Resuming from step 1" in caplog.text
    assert "hush" not in caplog.text + "".join(capsys.readouterr())
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hush" in file.read_bytes()]
