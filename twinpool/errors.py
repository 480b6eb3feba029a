"""Why a request is refused, or fails."""

from cluster.errors import Why


class RequestError(Exception):
    """Carries what OpenAI's error object needs. `param` names the field at fault.

    A `detail` may quote the request's text, so the client gets it and the log, which gets `reason`, does not.
    """

    retry_after_s = 1

    def __init__(
        self,
        message: str,
        param: str | None = None,
        code: str | None = None,
        status: int = 400,
        detail: str = "",
    ) -> None:
        super().__init__(f"{message}: {detail}" if detail else message)
        self.param, self.code, self.status = param, code, status
        self.reason = f"{message}." if detail else message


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
