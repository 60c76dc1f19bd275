"""What backends that serve the same model have in common."""

from gpulb.core.request import Request
from gpulb.core.tenants import ASSUMED_OUTPUT_TOKENS
from gpulb.policies.token_aware.affinity import Openings
from gpulb.policies.token_aware.speeds import Typical

_LEARNING_RATE = 0.02


class Peers:
    """Their usual speed and their usual request: the first guess for anything unknown."""

    def __init__(self) -> None:
        self.typical = Typical()
        self.openings = Openings()
        self.prompt_tokens = 0.0
        self.output_tokens: float = ASSUMED_OUTPUT_TOKENS
        self.opaque_seconds = 0.0  # The logarithm of an unreadable request's time, at weight 1.
        self.opaque_samples = 0
        self._samples = 0

    def expected_output(self, request: Request) -> float:
        if not request.generates:
            return 0.0
        return min(request.max_tokens or self.output_tokens, self.output_tokens)

    def finished(self, prompt_tokens: int, output_tokens: int) -> None:
        self._samples += 1
        self.prompt_tokens += (prompt_tokens - self.prompt_tokens) * max(
            _LEARNING_RATE, 1 / self._samples
        )
        # Short replies end first, so the early ones must not outweigh the assumption.
        self.output_tokens += _LEARNING_RATE * (output_tokens - self.output_tokens)

    def opaque_finished(self, log_seconds: float) -> None:
        self.opaque_samples += 1
        rate = max(_LEARNING_RATE / 2, 1 / self.opaque_samples)
        self.opaque_seconds += rate * (log_seconds - self.opaque_seconds)
