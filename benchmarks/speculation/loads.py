"""The loads. Each round has its own conversations, which are the same for every server."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Talk:
    """One user's conversation. Each turn is sent with the server's own earlier replies."""

    system: str
    turns: tuple[str, ...]
    output: int  # the most tokens in each reply
    original: str | None = None  # the file that is edited, which is also the prediction
    edited: str | None = None

    def is_right(self, reply: str) -> bool:
        """Whether it holds the whole edited file, white space aside."""
        return self.edited is not None and "".join(self.edited.split()) in "".join(reply.split())


@dataclass(frozen=True)
class Load:
    name: str
    arms: tuple[str, ...]  # those that a full run tries on it
    talks: Callable[[int], list[Talk]]  # of a round, all sent at once
    earlier: Callable[[int], list[Talk]] = lambda run: []  # sent before them, and not timed

    def shortened(self, output: int) -> "Load":
        """Only each user's first two turns, with at most `output` tokens in a reply."""

        def cut(talk: Talk) -> Talk:
            return replace(talk, turns=talk.turns[:2], output=min(talk.output, output))

        return Load(self.name, self.arms, lambda run: list(map(cut, self.talks(run))))


_LANGUAGES = {".py": "python", ".js": "javascript"}
# A file, a text in it, and what that is to become. SmolLM2-360M makes these changes; asked for
# most others, it gives the file back as it was, which would be easier still to draft.
_EDITS = (
    ("stock.py", "total_value", "stock_value"),
    ("client.js", "api.example.com/v2", "api.example.com/v3"),
    ("report.py", "LINE", "PATTERN"),
    ("stock.py", "running_low", "needs_reorder"),
    ("stock.py", "LOW_STOCK = 5", "LOW_STOCK = 12"),
    ("client.js", "MAX_RETRIES = 3", "MAX_RETRIES = 5"),
)
_AGENT_STEPS = (
    "Write a Python function fetch_status(url) that gets JSON with requests. It has a timeout of "
    "{seconds} seconds, and tries {tries} times.",
    "Write a function save_status(status) that appends it to {service}.log as a line of JSON, with "
    "the time.",
    "Write a Flask app whose route /health returns ok and the time as JSON, on port {port}.",
)
_AGENT_DETAILS = (
    ("shop", 8080, 5, 3),
    ("helpdesk", 5000, 10, 4),
    ("billing", 9000, 2, 5),
    ("search", 8000, 30, 3),
    ("mailer", 7000, 15, 6),
    ("payments", 8800, 3, 4),
    ("accounts", 3000, 20, 5),
)
QUESTIONS = (
    "Why do the seasons change, and why are they opposite in the two hemispheres?",
    "I start a new job next week and I am nervous. What advice do you have?",
    "Explain how a vaccine teaches the body to fight a disease.",
    "What should I see on a three-day trip to Lisbon?",
    "What led to the fall of the Western Roman Empire?",
    "Should I rent or buy a home? Talk me through it.",
    "How do I bake a good loaf of bread without a machine?",
    "Explain inflation to someone who has never studied economics.",
    "How can I get better at chess as an adult beginner?",
    "What is the difference between a process and a thread?",
    "My tomato plants have yellow leaves. What could be wrong?",
    "Why did jazz begin in New Orleans, and how did it spread?",
    "How do I train for my first ten-kilometre race?",
    "What happens to a star when it runs out of fuel?",
    "Help me write a kind note to a neighbour whose dog barks at night.",
    "Is it better to learn a language from books or by speaking? Why?",
)
_SCENES = (
    "a lighthouse keeper who finds a letter",
    "a night train that crosses a desert",
    "two sisters who inherit a bakery",
    "a diver who loses her way in a wreck",
    "the first snow in a mining town",
)


def _system(run: int, role: str) -> str:
    """It begins differently in each round, so that no server finds a prompt cached."""
    return f"Conversation {run + 100}. You are {role}."


def _edit(run: int, which: int, output: int) -> Talk:
    name, old, new = _EDITS[which % len(_EDITS)]
    text = (Path(__file__).with_name("files") / f"{name}.txt").read_text()
    ask = (
        f"Here is {name}:\n\n```{_LANGUAGES[Path(name).suffix]}\n{text}```\n\n"
        f"Replace `{old}` with `{new}`. Reply with the whole updated file."
    )
    return Talk(_system(run, "a code editor"), (ask,), output, text, text.replace(old, new))


def _agent(run: int, which: int) -> Talk:
    values = _AGENT_DETAILS[which % len(_AGENT_DETAILS)]
    details = dict(zip(("service", "port", "seconds", "tries"), values, strict=True))
    turns = tuple(f"{step.format(**details)} Reply with code only." for step in _AGENT_STEPS)
    return Talk(_system(run, "a coding agent"), turns, 160)


def _chat(run: int, which: int, output: int) -> Talk:
    return Talk(_system(run, "a helpful assistant"), (QUESTIONS[which % len(QUESTIONS)],), output)


def _story(run: int) -> Talk:
    ask = f"Write the opening of a novel about {_SCENES[run % len(_SCENES)]}."
    return Talk(_system(run, "a novelist"), (ask,), 128)


LOADS = (
    Load("edit", ("ngram", "prediction", "openvino"), lambda run: [_edit(run, run, 640)]),
    Load(
        "agent",
        ("suffix", "openvino"),
        lambda run: [_agent(run, run + 1)],
        earlier=lambda run: [_agent(run, run)],
    ),
    Load("agent-same", (), lambda run: [_agent(run, run)], earlier=lambda run: [_agent(run, run)]),
    Load("chat", ("draft_model",), lambda run: [_chat(run, run, 128)]),
    Load("prose", ("ngram", "openvino"), lambda run: [_story(run)]),
    Load("chat-16", ("ngram",), lambda run: [_chat(run, user, 64) for user in range(16)]),
    Load("edit-16", ("ngram",), lambda run: [_edit(run, user, 96) for user in range(16)]),
)
