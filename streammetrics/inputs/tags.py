"""Parses sequence tags, and builds the table that joins them into spans."""

import re
from typing import NamedTuple

import numpy as np

from streammetrics.inputs import checks
from streammetrics.inputs.classes import Classes, format_truncated_list
from streammetrics.kernels import spans

# For each scheme: all roles, the roles that may start a span, and the roles that may end one.
SCHEMES = {
    None: ("BIESLU", "BIESLU", "BIESLU"),
    "IOB2": ("BI", "B", "BI"),
    "IOBES": ("BIES", "BS", "ES"),
    "BILOU": ("BILU", "BU", "LU"),
}
ROLE_SYNONYMS = {"M": "I", "W": "S"}  # "middle" and "whole", in BMES and BMEWO

STANDARD_TAG_PATTERN = re.compile(r"(?P<role>[BIESLU])(-(?P<type>.*))?", re.DOTALL)
ROLE_FIRST_PATTERN = re.compile(r"(?P<role>[A-Za-z])([-_](?P<type>.*))?", re.DOTALL)
ROLE_LAST_PATTERN = re.compile(r"((?P<type>.*)[-_])?(?P<role>[A-Za-z])", re.DOTALL)
# "O", and special tokens: "[CLS]", "</s>", "PAD", "@@PADDING@@". Brackets around a tag, as in "<B-PER>", are not one.
NON_ENTITY_PATTERN = re.compile(
    r"O|[\[<](?![BIESLUMW][-_])(?!.*[-_][BIESLUMW].$).+[\]>]|[\W_]*PAD(DING)?[\W_]*", re.IGNORECASE
)


class Tag(NamedTuple):
    role: str  # the letter for the token's position in its span
    type: str


def build_grammar(tags: Classes, scheme: str | None, ignored_index: int | None) -> tuple[spans.Grammar, Classes]:
    """Return the table with which kernels join tags into spans, and the span types."""
    _, start_roles, end_roles = SCHEMES[checks.check_choice("scheme", scheme, *SCHEMES)]
    if not tags.has_names:
        raise ValueError(f'tags holds {tags.names[0]!r}, but must list names, such as ["O", "B-PER", "I-PER"].')
    entity_tags = {
        tag_index: text
        for tag_index, text in enumerate(map(str, tags.declared_names))
        if tag_index != ignored_index and not NON_ENTITY_PATTERN.fullmatch(text)
    }
    type_indices: dict[str, int] = {}
    rows = [(-1 if text in {"O", "o"} else spans.SPECIAL_TYPE, -1, -2, False, False) for text in tags.declared_names]
    for tag_index, (role, type_name) in zip(entity_tags, _parse_tags(list(entity_tags.values()), scheme), strict=True):
        type_index = type_indices.setdefault(type_name, len(type_indices))
        joins_next, joins_previous = type_index if role in "BI" else -1, type_index if role in "IEL" else -2
        rows[tag_index] = (type_index, joins_next, joins_previous, role in start_roles, role in end_roles)
    return spans.Grammar(np.array(rows, np.int64), len(type_indices)), Classes(
        list(type_indices), min_count=1, argument="the tags' types"
    )


def _parse_tags(texts: list[str], scheme: str | None) -> list[Tag]:
    """Parse all `texts` in one format, role first or role last, since a single tag such as "B_I" is ambiguous."""
    roles = SCHEMES[scheme][0]
    role_first_tags, role_last_tags = (
        _parse_matching_tags(texts, pattern, roles) for pattern in (ROLE_FIRST_PATTERN, ROLE_LAST_PATTERN)
    )
    is_standard_format = all(map(STANDARD_TAG_PATTERN.fullmatch, texts))
    if (
        not is_standard_format
        and len(role_first_tags) == len(role_last_tags) == len(set(texts))
        and role_first_tags != role_last_tags
    ):
        text = next(text for text in texts if role_first_tags[text] != role_last_tags[text])
        raise ValueError(
            f"tags holds {text!r}, which may mean {'-'.join(role_first_tags[text])!r} "
            f"or {'-'.join(role_last_tags[text])!r}. "
            'Spell the tags as in "B-PER".'
        )
    parsed_tags = (
        role_first_tags if is_standard_format or len(role_first_tags) >= len(role_last_tags) else role_last_tags
    )
    for text in texts:
        if text not in parsed_tags and not is_standard_format and (text in role_first_tags or text in role_last_tags):
            raise ValueError(
                f"tags holds {text!r} beside {format_truncated_list(list(parsed_tags), 3)}. "
                "Spell them all the same way round."
            )
        if text not in parsed_tags:
            raise ValueError(
                f'tags holds {text!r}, but with scheme={scheme!r} a tag is "O", a special token such as "[PAD]", '
                f'or one of {", ".join(roles)} with a type, such as "B-PER", "B_PER" or "PER-B".'
            )
    return [parsed_tags[text] for text in texts]


def _parse_matching_tags(texts: list[str], pattern: re.Pattern[str], roles: str) -> dict[str, Tag]:
    """Parse the `texts` that match `pattern` and have one of `roles`."""
    parsed_tags = {}
    for match in filter(None, map(pattern.fullmatch, texts)):
        letter = match["role"].upper()
        role = ROLE_SYNONYMS.get(letter, letter)
        if role in roles:
            parsed_tags[match.string] = Tag(role, match["type"] or "_")
    return parsed_tags
