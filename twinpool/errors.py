"""Why a request is refused."""


class RequestError(Exception):
    """Carries what OpenAI's error object needs. `param` names the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status
