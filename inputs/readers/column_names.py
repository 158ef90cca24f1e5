"""The names by which the columns of a row are recognised."""

# Each standard column, and the aliases that are read in its place when it is absent.
COLUMNS = {
    "text": (),
    "messages": ("conversations", "conversation"),
    "prompt": (),
    "completion": ("output", "response", "answer"),
    "instruction": ("question",),
    "input": ("context",),
    "chosen": ("preferred_output",),
    "rejected": ("non_preferred_output",),
    "system": ("system_prompt", "system_message"),
    "history": (),
    "tools": ("functions",),
    "chat_template_kwargs": (),
}


def with_aliases(*names: str) -> list[str]:
    """Returns these standard names together with their aliases."""
    return [alias for name in names for alias in (name, *COLUMNS[name])]


# The columns by which a table's header is found and copies of a row are recognised. Which rows a run holds out depends
# on this set, so a change to it, such as a new alias above, keeps such runs from resuming.
CONTENT_COLUMNS = frozenset(
    with_aliases("text", "messages", "prompt", "instruction", "input", "completion", "chosen", "rejected")
) | {"content", "caption", "video", "input_ids", "prompt_ids", "chosen_ids", "rejected_ids"}
