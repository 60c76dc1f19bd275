import json

from tests.cli.in_thread import command


async def test_it_tells_of_a_request(lb, engine, capsys):
    request_id = (await lb.chat()).headers["x-request-id"]
    assert await command("why", f"{request_id}\r", lb=lb) == 0  # As cut from curl's headers.
    title, about, choice, ending = capsys.readouterr().out.splitlines()
    assert title.startswith(request_id) and about == "route /v1/chat/completions, model m"
    assert f"went to {engine.name}" in choice
    assert ending.endswith("It was answered (200): 7 prompt tokens, 3 of output.")

    assert await command("why", request_id, "--json", lb=lb) == 0
    assert json.loads(capsys.readouterr().out)["requests"][0]["backend"] == engine.name


async def test_an_unknown_id_fails(lb, capsys):
    assert await command("why", "a/b c", lb=lb) == 1
    assert "'a/b c' is not among the last" in capsys.readouterr().err
    assert await command("why", " ", lb=lb) == 2
