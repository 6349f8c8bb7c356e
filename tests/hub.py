"""A stand-in for Hugging Face on loopback, which serves folders as repositories to the real client."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse


@contextlib.contextmanager
def serving(revisions):
    """`revisions` maps each revision of owner/name to a folder. Yields the endpoint."""
    commits = {hashlib.sha1(name.encode()).hexdigest(): folder for name, folder in revisions.items()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
            match = re.fullmatch(r"(?:/api/models)?/owner/name(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
            kind, revision, name = match.groups() if match else (None, "absent", None)
            commit = revision if revision in commits else hashlib.sha1((revision or "main").encode()).hexdigest()
            if commit not in commits:
                return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
            folder = commits[commit]
            files = {str(one.relative_to(folder)): one.read_bytes() for one in folder.rglob("*") if one.is_file()}
            files[".gitattributes"] = b"*.safetensors filter=lfs"
            tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
            if kind == "resolve":
                return self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{tags[name]}"'})
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]
            about = {"id": "owner/name", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(tree if kind == "tree" else about).encode(), {})

        do_HEAD = do_GET

        def answer(self, status, content, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
