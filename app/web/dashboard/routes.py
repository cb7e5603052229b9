"""The dashboard's paths. They are open to the gate, since the door makes its own checks."""

from app.jobs.registry import Registry
from app.queue.database import Database
from app.storage.store import Store
from app.web.control import Control
from app.web.dashboard.actions import Actions
from app.web.dashboard.door import Action, Door, View
from app.web.dashboard.home_page import HomePage
from app.web.dashboard.job_pages import JobPages
from app.web.dashboard.rendering import static_file
from app.web.dashboard.state_pages import StatePages
from app.web.gate import Route
from app.web.hub import Hub
from app.web.overview import Overview


def dashboard_routes(
    door: Door,
    db: Database,
    store: Store,
    registry: Registry,
    overview: Overview,
    control: Control,
    hub: Hub,
) -> list[Route]:
    do = Actions(db, control)
    state, jobs = StatePages(db, registry, overview, hub), JobPages(db, store, registry, overview)
    views: dict[str, View] = {
        "/": HomePage(db, overview).show,
        "/jobs": jobs.list_jobs,
        "/jobs/{id}": jobs.show,
        "/jobs/{id}/{part:payload|result|meta}.json": jobs.download_json,
        "/jobs/{id}/output.txt": jobs.download_output,
        "/jobs/{id}/{side:inputs|outputs}/{role}": jobs.download_file,
        "/queues": state.queues,
        "/workers": state.workers,
        "/schedules": state.schedules,
        "/deliveries": state.deliveries,
        "/environments": state.environments,
    }
    actions: dict[str, Action] = {
        "/do/retry": do.retry,
        "/do/cancel": do.cancel,
        "/do/replay": do.replay,
        "/do/pause": do.pause,
        "/do/resume": do.resume,
    }
    return [
        *(Route("GET", path, door.view(view), None) for path, view in views.items()),
        *(Route("POST", path, door.action(action), None) for path, action in actions.items()),
        Route("GET", "/sign-in", door.sign_in_page(), None),
        Route("POST", "/sign-in", door.sign_in(), None),
        Route("POST", "/sign-out", door.sign_out(), None),
        Route("GET", "/static/{name}", door.unlocked(static_file), None),
    ]
