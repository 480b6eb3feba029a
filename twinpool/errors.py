"""Why a request is refused, or fails."""

from cluster.errors import Why


class RequestError(Exception):
    """Carries what OpenAI's error object needs. `param` names the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status


_UNSERVED: dict[Why, tuple[str, str, int]] = {
    "starting": ("no worker is ready", "unavailable", 503),
    "stopping": ("the server is shutting down", "unavailable", 503),
    "no_worker": ("no worker came back in time", "unavailable", 503),
    "deadline": ("its time limit has passed", "deadline_exceeded", 504),
    "adapter_gone": ("its adapter has just been removed", "model_not_found", 404),
    "poison": ("three workers died while running it, the last with nothing else", "worker_killed", 500),
}


def unserved(why: Why) -> RequestError:
    reason, code, status = _UNSERVED[why]
    return RequestError(f"The request cannot be served: {reason}.", code=code, status=status)
