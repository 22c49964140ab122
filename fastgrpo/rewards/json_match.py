"""`json_match`: judges an answer in JSON by the true one, by a schema, or by both."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastgrpo.rewards.answers import is_empty, structures
from fastgrpo.rewards.texts import last_replies
from fastgrpo.util.replies import Reply
from fastgrpo.util.text import quoted


def json_match(
    completions: Sequence[Any],
    *,
    schema: Mapping[str, Any] | None = None,
    partial_credit: bool = True,
    **keywords: Any,
) -> list[float | None]:
    """The share of the fields in which the completion's JSON equals the `answer` column.

    Without `partial_credit`, it is 1 or 0. An answer that is not one JSON object or array gets 0,
    and so does one that breaks the JSON Schema `schema`. A row without a true answer is judged by
    the schema alone, or else gets None.
    """
    if "answer" not in keywords and schema is None:
        raise ValueError("json_match needs a column `answer`, or the option `schema`.")
    cells = keywords.get("answer", [None] * len(completions))
    is_valid = None if schema is None else _validator(schema)

    def reward(reply: Reply, cell: Any) -> float | None:
        truth = _truth(cell)
        if truth is None and is_valid is None:
            return None
        given = structures.in_reply(reply)
        if given is None or (is_valid and not is_valid(given)):
            return 0.0
        if truth is None:
            return 1.0
        if partial_credit:
            return structures.share_right(truth, given)
        return float(structures.equal(truth, given))

    replies = last_replies(completions, keywords)
    return [reward(reply, cell) for reply, cell in zip(replies, cells, strict=True)]


def _truth(cell: Any) -> structures.Structure | None:
    truth = structures.in_cell(cell)
    if truth is None and not is_empty(cell):
        raise ValueError(
            f"The answer {quoted(str(cell)):.200} is not a JSON object or array. Mend that row, or "
            "use answer_match for plain answers."
        )
    return truth


def _validator(schema: Mapping[str, Any]) -> Callable[[Any], bool]:
    try:
        import jsonschema
        import referencing
    except ImportError:
        raise ImportError("A schema needs jsonschema. Run `pip install jsonschema`.") from None
    kind = jsonschema.validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"`schema` is no JSON Schema: {error.message}. Mend it.") from None
    # With a registry of its own, it downloads nothing that a `$ref` names.
    return kind(schema, registry=referencing.Registry()).is_valid
