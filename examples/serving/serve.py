"""Ranks items over HTTP, with a model that follows its job: GET /rank?user=7&items=1,2"""

import argparse
import json
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import torch
from model import Ranker
from torch import Tensor

import sateen

MAX_ITEMS = 1000


class Service(ThreadingHTTPServer):
    def __init__(self, port: int, source: sateen.Model) -> None:
        self.source, self.ranker = source, Ranker(source).eval()
        super().__init__(("127.0.0.1", port), Handler)

    def rank(self, user: Tensor, items: Tensor) -> dict[str, object]:
        # The call alone would see one step too. The block lets the answer say which.
        with self.source.hold() as step, torch.inference_mode():
            chances, age = self.ranker(user.expand(len(items)), items).sigmoid(), self.source.age
        order = chances.argsort(descending=True)
        ranked = {"items": items[order].tolist(), "chances": chances[order].tolist()}
        return {**ranked, "step": step, "age": round(age, 3), "problem": self.source.problem}


class Handler(BaseHTTPRequestHandler):
    server: Service

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        try:
            query = parse_qs(url.query)
            user, items = ids(query["user"][0], 1), ids(query["items"][0], MAX_ITEMS)
        except (KeyError, ValueError, RuntimeError):
            usage = f"expected /rank?user=ID&items=ID,ID with up to {MAX_ITEMS} items"
            return self.answer(HTTPStatus.BAD_REQUEST, {"error": usage})
        if url.path != "/rank":
            return self.answer(HTTPStatus.NOT_FOUND, {"error": "there is only /rank"})
        self.answer(HTTPStatus.OK, self.server.rank(user, items))

    def answer(self, status: HTTPStatus, content: dict[str, object]) -> None:
        body = (json.dumps(content) + "\n").encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def ids(text: str, most: int) -> Tensor:
    """Any further comma stays in the last number, which is then refused."""
    return torch.tensor([int(it) for it in text.split(",", most - 1)], dtype=torch.int64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--ticket", help="a file from `sateen ticket`, on another machine")
    given = parser.parse_args()
    torch.set_num_threads(1)
    with sateen.follow("ranker", ticket=given.ticket) as source, Service(given.port, source) as it:
        print(f"http://127.0.0.1:{it.server_port}/rank", flush=True)
        it.serve_forever()


if __name__ == "__main__":
    main()
