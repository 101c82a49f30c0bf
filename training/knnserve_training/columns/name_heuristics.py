"""Heuristics on column names. A rule that uses one also requires evidence from the values."""

import re


def _parse_token_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ID_TOKENS = _parse_token_set("id ids pid uid uuid guid identifier barcode sku mrn ssn 编号 序号")
_NUMBER_TOKENS = _parse_token_set("number no nr num nbr code key name #")
_ENTITY_TOKENS = _parse_token_set(
    "sample specimen patient subject participant individual person customer client user employee "
    "student animal donor record case serial account order invoice ticket member subj"
)
#: Matches names without a token boundary, such as "customerid", "SUBJID" and "Kundennummer".
_JOINED_ID_PATTERN = re.compile(
    rf"({'|'.join(sorted(_ENTITY_TOKENS))}|cust|usubj|pat|emp|acct|item|product|device|session"
    r"|transaction|visit|kunden|proben|patienten|id)(id|no|nr|num|number|nummer)"
)
#: Matches the concatenated tokens of names such as "FileName", "source_file" and "video name".
_RECORDING_PATTERN = re.compile(
    r"(source|src|input|data|raw)?(file|recording)(name|path|id|no|number)?|fname"
    r"|(audio|video|image|img|clip|scan|wav)(file)?(file|name|path)"
)
INDEX_TOKENS = _parse_token_set(
    "index idx row rownames rownum no nr number n # sn obs entry unnamed"
)
DATE_TOKENS = _parse_token_set("date datetime timestamp dob datum fecha 日期")
COMMENT_TOKENS = _parse_token_set("comment comments note notes remark remarks 备注")
#: Names of quantities whose values may be consecutive integers or have leading zeros.
QUANTITY_TOKENS = _parse_token_set(
    "age year years month months day days week hour hours minute time t x n dose temperature temp "
    "size rank length width height depth weight distance level count score speed price ranking "
    "position place"
)
_BIRTH_PATTERN = re.compile(
    r"birth|\b(d ?o ?b|b ?day|b ?date|born|ddn|geb)\b|brth|geburt|geboorte|naissance|nacimiento"
    r"|nasc(ita|imento)|fødsel|födelse|urodz|рожд|出生|生日|生年"
)
#: Matches the concatenated tokens of names such as "Surname", "first_name" and "Contact email".
_PERSONAL_DATA_PATTERN = re.compile(
    r".*((first|last|full|given|family|middle|sur|fore|nick|user|vor|nach)name|e?mailaddress"
    r"|phone(number)?|password)|姓名"
)
_AGE_TOKENS = _parse_token_set("age alter edad âge idade leeftijd 年龄")
_TARGET_TOKENS = _parse_token_set("target label class y outcome")
#: Tokens that describe an encoding or transform of a quantity, as in "log_price".
_TRANSFORM_TOKENS = _NUMBER_TOKENS | _parse_token_set(
    "id encoded log ln sqrt sq c z scaled centered std normalized"
)


def tokenize_name(name: str) -> list[str]:
    """Split a name such as "PassengerId" into lower-case tokens, omitting digits and units."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"[(\[].*[)\]]", "", name))
    return re.findall(r"[^\W\d_]+|#", spaced_name.casefold())


def is_id_name(tokens: list[str]) -> bool:
    """Return whether `tokens` name an ID, such as "ward_id", "id_cliente" or "Sample No"."""
    is_entity_number = (
        len(tokens) > 1 and tokens[-1] in _NUMBER_TOKENS and tokens[-2] in _ENTITY_TOKENS
    )
    last_token = tokens[-1] if tokens else ""
    return (
        is_entity_number
        or last_token in _ID_TOKENS
        or tokens[:1] == ["id"]
        or bool(_JOINED_ID_PATTERN.fullmatch(last_token))
    )


def is_entity_name(tokens: list[str]) -> bool:
    """Return whether `tokens` name an individual ("patient"), and not a category ("ward_id")."""
    name = "".join(tokens)
    return name in _ID_TOKENS or name in _ENTITY_TOKENS or bool(_JOINED_ID_PATTERN.fullmatch(name))


def is_recording_name(tokens: list[str]) -> bool:
    """Return whether a column name denotes the file or recording that each row came from."""
    return bool(_RECORDING_PATTERN.fullmatch("".join(tokens)))


def is_personal_data_name(tokens: list[str]) -> bool:
    """Return whether `tokens` denote a person's name or contact details."""
    return bool(_PERSONAL_DATA_PATTERN.fullmatch("".join(tokens)))


def is_birth_date_name(name: str) -> bool:
    return bool(_BIRTH_PATTERN.search(" ".join(tokenize_name(name))))


def is_age_name(name: str) -> bool:
    return not _AGE_TOKENS.isdisjoint(tokenize_name(name))


def is_target_like_name(name: str, target_name: str, *, only_rescaled: bool) -> bool:
    """Return whether `name` suggests a copy of the target, as "log_price" does for "price".

    Generic names such as "label" also match. Unless `only_rescaled` is true, so do names that add
    or omit tokens, such as "price_band".
    """
    tokens, target_tokens = _extract_content_tokens(name), _extract_content_tokens(target_name)
    if not tokens or not target_tokens:
        return False
    if tokens == target_tokens or tokens <= _TARGET_TOKENS:
        return True
    return not only_rescaled and (
        target_tokens <= tokens or tokens <= _TARGET_TOKENS | target_tokens
    )


def _extract_content_tokens(name: str) -> set[str]:
    """Return the tokens of `name` except transforms. Numbers count, as in "pop2022"."""
    return {*tokenize_name(name), *re.findall(r"(?<!log)\d\d+", name)} - _TRANSFORM_TOKENS
