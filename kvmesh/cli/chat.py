"""`kvmesh chat`: a conversation in the terminal. Replies go to stdout, all else to stderr."""

import contextlib
import re
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from kvmesh.cli.client_options import DEFAULT_URL, ApiKey, Url
from kvmesh.client.errors import ServerError

if TYPE_CHECKING:
    from kvmesh.client.connection import ServerClient

# A model can be made to write escape sequences, which a terminal would obey.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(
    message: Annotated[
        str | None, typer.Argument(help="Send this one message and exit; so does piped input.")
    ] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A model or an adapter. By default, the server's first."),
    ] = None,
    system_prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Open the conversation with this.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The longest reply.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, metavar="T", help="0 is greedy. Unset: the model's.")
    ] = None,
) -> None:
    """Chat with a running server, and see what each turn reused."""
    from kvmesh.client.connection import ServerClient

    options = {"max_tokens": max_tokens, "temperature": temperature}
    conversation = _Conversation(ServerClient(url, api_key), model, system_prompt, options)
    if message is None and not sys.stdin.isatty():
        try:
            message = sys.stdin.buffer.read().decode("utf-8-sig").strip()
        except UnicodeDecodeError as error:
            raise ServerError(f"the input is not UTF-8, at byte {error.start}") from None
    if message is None:
        _converse(conversation)
    elif message:
        conversation.say(message)
    else:
        raise ServerError("the message is empty")


class _Conversation:
    def __init__(
        self,
        connection: "ServerClient",
        model: str | None,
        system: str | None,
        options: dict[str, Any],
    ) -> None:
        self.notes = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._connection = connection
        self._options = options
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []
        self.choose(model)

    def choose(self, name: str | None) -> None:
        """With None, the server's first. The conversation goes on."""
        if not (names := self.models()):
            raise ServerError(f"{self._connection.url} serves no model")
        if name not in (None, *names):
            raise ServerError(f"there is no model {name!r}; the server has {', '.join(names)}")
        self.model = name or names[0]

    def models(self) -> list[str]:
        return [card["id"] for card in self._connection.get("/v1/models")["data"]]

    def forget(self) -> None:
        self._turns.clear()

    def say(self, text: str) -> None:
        """A turn that fails or is interrupted is left out of the history."""
        turns = [*self._turns, {"role": "user", "content": text}]
        body = {
            "model": self.model,
            "messages": self._opening + turns,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._options,
        }
        began, first_token, answer, usage = time.monotonic(), None, "", None
        with self._connection.stream("/v1/chat/completions", body) as (group, events):
            try:
                for event in events:
                    usage = event.get("usage") or usage
                    delta = event["choices"][0]["delta"] if event["choices"] else {}
                    if thought := delta.get("reasoning") or delta.get("reasoning_content"):
                        self.notes.print(_CONTROL_CHARACTERS.sub("", thought), style="dim", end="")
                    if content := delta.get("content"):
                        print(_CONTROL_CHARACTERS.sub("", content), end="", flush=True)
                        answer += content
                    if (thought or content) and first_token is None:
                        first_token = time.monotonic() - began
            finally:
                print(flush=True)
        if usage is None:
            raise ServerError("the reply was cut off")
        self._turns = [*turns, {"role": "assistant", "content": answer}]
        reused = usage["prompt_tokens_details"]["cached_tokens"]
        facts = [group, f"{reused:,} of {usage['prompt_tokens']:,} prompt tokens reused"]
        if first_token is not None:
            facts.append(f"first token in {first_token * 1000:,.0f} ms")
        self.notes.print(f"[{', '.join(facts)}]", style="dim")


def _converse(conversation: _Conversation) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)

    conversation.notes.print(
        f"{conversation.model}. /clear starts again; /model switches; /exit or Ctrl-D leaves."
    )
    while True:
        try:
            line = input("\n> ").strip()
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if line in ("/exit", "/quit"):
            return
        try:
            if line == "/clear":
                conversation.forget()
            elif line == "/model":
                conversation.notes.print("\n".join(conversation.models()))
            elif line.startswith("/model "):
                conversation.choose(line.removeprefix("/model").strip())
            elif line:
                conversation.say(line)
        except KeyboardInterrupt:
            conversation.notes.print("[stopped]", style="dim")
        except ServerError as error:
            conversation.notes.print(f"error: {error}", style="red")
