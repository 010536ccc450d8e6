"""The web application behind `winnow review`."""

import secrets
from functools import cache
from typing import Any, Literal

from flask import Flask, Response, abort, request
from pydantic import BaseModel, Field, ValidationError

from winnow.data_pipelines.errors import StorageError, WinnowError
from winnow.trainer.report.gallery import Filters
from winnow.trainer.report.pictures import Pictures
from winnow.trainer.report.review import Review
from winnow.trainer.report.run_page import render_map
from winnow.trainer.runs.decisions import Change

MAX_CARDS = 50_000  # in one answer, and so in one selection
_HOSTS = ["127.0.0.1", "localhost"]  # with any port, for the sake of SSH tunnels
_HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Search(BaseModel):
    filters: Filters
    after: int | None = None
    limit: int = Field(gt=0, le=MAX_CARDS)


class Shown(BaseModel):
    rows: list[int]


def create_app(review: Review, token: str) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config["TRUSTED_HOSTS"] = _HOSTS
    _guard(app, token)
    _add_pages(app, review)
    _add_api(app, review)
    return app


def _guard(app: Flask, token: str) -> None:
    @app.before_request
    def admit() -> None:
        if request.headers.get("Origin") not in (None, f"http://{request.host}"):
            abort(403, "Requests from other sites are refused.")
        # Not a cookie, which browsers would also send to every other port of this machine.
        if not secrets.compare_digest(request.args.get("token", "").encode(), token.encode()):
            abort(403, "Open the whole address that `winnow review` printed. It changes with each start.")

    @app.after_request
    def restrict(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(WinnowError)
    def explain(error: WinnowError) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 503 if isinstance(error, StorageError) else 400

    @app.errorhandler(ValidationError)
    def refuse(error: ValidationError) -> tuple[dict[str, str], int]:
        return {"error": f"The request is not valid: {error.errors()[0]['msg']}."}, 400


def _add_pages(app: Flask, review: Review) -> None:
    dataset, sample_ids = review.original.dataset, review.gallery.labels.sample_id
    pictures = Pictures(dataset) if dataset else None
    app.add_url_rule("/", "page", review.page)
    app.add_url_rule("/map", "map", cache(lambda: render_map(review.gallery.labels)))

    @app.get("/<any(thumbnail, image):size>/<int:row>")
    def picture(size: str, row: int) -> Response:
        if not pictures or row >= len(sample_ids):
            abort(404)
        jpeg = (pictures.thumbnail if size == "thumbnail" else pictures.full_size)(int(sample_ids[row]))
        return Response(
            jpeg or abort(404), mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=3600"}
        )


def _add_api(app: Flask, review: Review) -> None:
    @app.post("/api/find")
    def find() -> dict[str, Any]:
        search = Search.model_validate_json(request.get_data())
        return review.find(search.filters, search.after, search.limit)

    @app.post("/api/state")
    def state() -> dict[str, Any]:
        return review.state(Shown.model_validate_json(request.get_data()).rows)

    @app.get("/api/examples")
    def examples() -> list[int]:
        return review.examples(request.args["class"])

    @app.get("/api/values")
    def values() -> list[str]:
        return review.gallery.values(request.args["column"], request.args["text"])

    @app.post("/api/decide")
    def decide() -> dict[str, Any]:
        review.decide(Change.model_validate_json(request.get_data()))
        return {}

    @app.post("/api/<any(undo, redo):action>")
    def step(action: Literal["undo", "redo"]) -> dict[str, Any]:
        return review.step(action)

    @app.get("/api/decisions")
    def download() -> dict[str, Any]:
        return review.download().model_dump()

    @app.post("/api/decisions")
    def load() -> dict[str, int]:
        return {"count": review.load(request.get_data(), request.args["name"])}

    @app.post("/api/refit")
    def refit() -> dict[str, Any]:
        review.refit()
        return {}
