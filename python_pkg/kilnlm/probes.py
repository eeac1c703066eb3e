"""Learns what a chat template does by rendering made-up conversations."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from kilnlm.errors import KilnError
from kilnlm.messages import ROLES, Message

# The first whose texts are all in the template's source.
FAMILIES = {
    "chatml": ["<|im_start|>"],
    "llama3": ["<|start_header_id|>"],
    "gemma": ["<start_of_turn>"],
    "llama2": ["<<SYS>>"],
    "mistral": ["[INST]"],
    "phi3": ["<|assistant|>", "<|end|>"],
    "zephyr": ["<|assistant|>"],
}
# No template holds these. Mistral's want an id of nine characters.
WORD, OTHER_WORD, _CALL_ID = "Zqx", "Zqy", "a" * 9
# What must come before a role in a conversation.
_LEADS = {"assistant": ["user"], "tool": ["user", "assistant"]}


def family_of(source: str) -> str:
    return next((name for name, texts in FAMILIES.items() if all(text in source for text in texts)), "other")


def tools(name: str = "a") -> list[Message]:
    parameters = {"type": "object", "properties": {}}
    return [{"type": "function", "function": {"name": name, "description": "a", "parameters": parameters}}]


def shows(render: Callable[..., str], *arguments: object) -> bool:
    """Whether WORD gets into the prompt."""
    try:
        return WORD in render(*arguments)
    except KilnError:
        return False


def sample(roles: Sequence[str]) -> list[Message]:
    """A conversation with WORD in its last message but one, and OTHER_WORD in the last."""
    messages: list[Message] = []
    for index, role in enumerate(roles):
        text = {2: WORD, 1: OTHER_WORD}.get(len(roles) - index, "a")
        if role == "assistant" and "tool" in roles[index + 1 : index + 2]:
            messages.append({"role": role, "content": "", "tool_calls": [_call(text)]})
        else:
            messages.append({"role": role, "content": text} | ({"tool_call_id": _CALL_ID} if role == "tool" else {}))
    return messages


def outline(message: Message) -> Message:
    """The message's shape, without anything that its sender chose."""
    fields = {key: value and _CALL_ID for key, value in message.items()} | {"role": message["role"]}
    return fields | ({"tool_calls": [_call("a")] * len(message["tool_calls"])} if "tool_calls" in message else {})


def lead(after: str | None, role: str) -> list[str]:
    """The roles of a short conversation that ends with these two."""
    if role not in ROLES or after not in (None, *ROLES):
        raise KilnError(f"A role must be one of {', '.join(ROLES)}.")
    roles = [role] if after is None else [*_LEADS.get(after, []), after, role]
    return ["system" if name == "developer" else name for name in roles]


def seam(render: Callable[..., str], pieces: Callable[[str], list[str]], roles: list[str]) -> tuple[str, str]:
    """The text between the last two messages, cut where the earlier one ends."""
    messages = sample(roles)
    earlier = messages[:-1]
    # Some templates write a system message only with a user's after it, and treat a last reply apart.
    if roles[-1] in ("system", "assistant"):
        messages.append({"role": "user", "content": "a"})
    before, found, _ = render(messages).partition(OTHER_WORD)
    if not found or (earlier and WORD not in before):
        raise KilnError(f"The chat template has no place for the roles {', '.join(roles)}.")
    gap = before.rpartition(WORD)[2]
    ending = render(earlier).partition(WORD)[2] if earlier else ""
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(pieces(gap), pieces(ending), strict=False))
    closing = "".join(piece for piece, _ in shared)
    return closing, gap[len(closing) :]


def _call(text: str) -> Message:
    return {"id": _CALL_ID, "type": "function", "function": {"name": "a", "arguments": {"a": text}}}
