"""Batches and single jobs on real llama.cpp, through the official SDK."""

import json

from tests.real.clients import eventually, openai_client


def batch_file(model, count, **body):
    lines = (
        {
            "custom_id": f"line-{number}",
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {
                "model": model,
                "messages": [{"role": "user", "content": f"Count up from {number}."}],
                **body,
            },
        }
        for number in range(count)
    )
    return "\n".join(map(json.dumps, lines)).encode()


def submit(client, content):
    file = client.files.create(file=("input.jsonl", content), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )


def lines_of(client, file_id):
    return [json.loads(line) for line in client.files.content(file_id).content.splitlines()]


def test_a_batch_outlives_an_engine(serve, llamas, start_llama):
    doomed = start_llama()
    client = openai_client(serve(llamas[0], doomed, jobs={"dir": "jobs"}))
    model = client.models.list().data[0].id
    invalid = {"custom_id": "invalid", "body": {"model": model, "messages": "no list"}}
    content = batch_file(model, 24, max_tokens=8) + b"\n" + json.dumps(invalid).encode()
    batch = submit(client, content)
    eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed)
    doomed.kill()
    eventually(lambda: client.batches.retrieve(batch.id).status == "completed")

    batch = client.batches.retrieve(batch.id)
    answers, errors = (lines_of(client, it) for it in (batch.output_file_id, batch.error_file_id))
    assert [line["custom_id"] for line in answers] == [f"line-{number}" for number in range(24)]
    bodies = [line["response"]["body"] for line in answers]
    assert all(body["choices"][0]["message"]["content"] for body in bodies)
    assert batch.usage.output_tokens == sum(body["usage"]["completion_tokens"] for body in bodies)
    assert [(it["custom_id"], it["response"]["status_code"]) for it in errors] == [("invalid", 400)]


def test_a_live_request_does_not_wait_for_the_lines_in_every_slot(serve, llamas):
    gpulb = serve(llamas[0], jobs={"dir": "jobs"})
    client = openai_client(gpulb)
    model = client.models.list().data[0].id
    batch = submit(client, batch_file(model, 16, max_tokens=900, ignore_eos=True))
    eventually(lambda: gpulb.status()["jobs"]["running_requests"] > 1)

    messages = [{"role": "user", "content": "Say hello."}]
    answer = client.chat.completions.create(model=model, messages=messages, max_tokens=4)
    assert answer.choices[0].message.content
    assert client.batches.retrieve(batch.id).request_counts.completed == 0

    client.batches.cancel(batch.id)
    eventually(lambda: client.batches.retrieve(batch.id).status == "cancelled")
    assert gpulb.status()["jobs"]["running_requests"] == 0
