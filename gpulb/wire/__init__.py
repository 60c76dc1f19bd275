"""HTTP, event-stream and inference-API formats, as pure functions of bytes."""
