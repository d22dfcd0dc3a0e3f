"""What a secret is: by its name and its value, the same in the environment, on a command line and in text."""

import re
from enum import IntEnum
from functools import lru_cache

JUDGED_CHARACTERS = 128  # of a value; its start says enough, and a bound keeps every search linear


class Named(IntEnum):
    """Whether a name is a secret's."""

    NO = 0
    NEARBY = 1  # such as `key` in a sentence: the next word is a secret only if it looks generated
    MAYBE = 2  # such as `key`: its value is one if it looks generated, or like a passphrase
    LIKELY = 3  # such as `ACME_TOKEN`, which is one unless its value is short or an identifier
    YES = 4


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_SECRETS = _set("password passwd passphrase passcode pwd secret credential credentials creds authorization cookie")
# These name a secret or something ordinary, which the word before them decides.
_AMBIGUOUS = _set("key token pass pw pat auth sig signature session sessionid dsn webhook jwt sas bearer salt")
_OF_A_SERVICE = _set(
    """api access secret private license account auth oauth bearer refresh session security client app application
    service subscription signing encryption master admin root user login bot personal deploy registry db database sql
    mysql postgres pg redis mongo smtp mail ftp ssh proxy basic sas csrf jwt wandb hf hub huggingface openai anthropic
    comet neptune mlflow clearml kaggle ngc aws azure gcp github gh gitlab slack discord telegram sentry pypi docker"""
)
_OF_A_MODEL = _set(
    """eos bos pad unk sep cls mask eot eod sos start end stop next last first prev special new image img audio video
    text prefix suffix blank per monitor metric sort cache hash label target input output feature loss state dict group
    partition foreign object lookup column ckpt checkpoint public pub forward backward single second"""
)
_COUNTS_AND_SWITCHES = _set("max min num n total use no is has with skip enable disable require ask")
_VARIANTS = _set("value val str string b64 base64 hex prod dev staging test read write ro rw old base header")
_DESCRIPTIONS = _set("file path dir name names type id ids len length size count hash env var arn url uri")

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_GLUED = re.compile(r"(.+)(password|passwd|secret|token|key|pass|pwd)")  # as in PGPASSWORD or apikey

_NO_VALUE = re.compile(
    r"(?i:none|null|nil|true|false|yes|no|on|off|auto|str|bytes|bool|int|string|required|optional|unset|redacted)"
    r"|<[^<>\s]*>|\[[\w/]*\]|\W*"  # a placeholder, a mask, or a tokenizer's special token
    r"|\$[A-Z_]+|\$[({].*|\{[\w.\[\]'\"()!:]*\}|\{\{.*|%(?:\(\w+\))?s"  # filled in later
    r"|[A-Z]+(?:_[A-Z]+)*_(?:KEY|TOKEN|SECRET|PASSWORD)"  # the name of the variable that holds it
)
_FILE = re.compile(r"(?:~|\.{0,2})/[\w./-]*|[\w./-]+\.(?:json|ya?ml|txt|pem|py|pt|pth|ckpt|bin|safetensors|parquet)")
_IDENTIFIER = re.compile(r"[a-z]+(?:[_.][a-z]+)+")
_CLASS_NAME = re.compile(r"For[A-Z]|Model|Config|Norm|Layer|Block|Attention")  # Wav2Vec2ForCTC has few other words
_PASSPHRASE = re.compile(r"[a-z]{3,}(?:-[a-z]{3,}){2,}|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|\w+[!#$&*]+\w*")


@lru_cache(maxsize=4096)
def named(name: str) -> Named:
    """`name` is in snake, kebab, dotted or camel case. An option keeps its dashes."""
    words = [part for word in _WORD.findall(name) if not word.isdigit() for part in _unglued(word.lower())]
    while len(words) > 1 and (words[-1] in _VARIANTS or words[-2:] in (["key", "id"], ["webhook", "url"])):
        words.pop()
    *_, before, last = "", "", *words
    if last not in _SECRETS | _AMBIGUOUS:
        within = last not in _DESCRIPTIONS and any(word in _SECRETS or word in ("key", "token") for word in words)
        return Named.MAYBE if within and _OF_A_MODEL.isdisjoint(words) else Named.NO
    if last in _AMBIGUOUS and before in _OF_A_MODEL:
        return Named.NO
    if words[0] in _COUNTS_AND_SWITCHES or before in _COUNTS_AND_SWITCHES:
        return Named.MAYBE
    is_setting = name.isupper() or name.startswith("--")
    if last in _SECRETS or (before in _OF_A_SERVICE and last != "session"):
        return Named.YES
    if is_setting and last in ("token", "pass", "pat", "auth"):
        return Named.LIKELY if before else Named.YES
    return Named.LIKELY if last in ("pw", "webhook") or words == ["pass"] else Named.MAYBE


def can_be_secret(value: str, name: Named) -> bool:
    """Whether this value is a secret, under a name of that kind."""
    value = value[:JUDGED_CHARACTERS]
    if not name or _NO_VALUE.fullmatch(value) or (_FILE.fullmatch(value) and not looks_random(value)):
        return False
    if name is Named.YES or (name is Named.LIKELY and len(value) >= 8 and not _IDENTIFIER.fullmatch(value)):
        return True
    if "://" in value:  # the parts of a URL are judged one by one
        return False
    is_passphrase = name is not Named.NEARBY and bool(_PASSPHRASE.fullmatch(value))
    return is_passphrase or any(map(_looks_generated, re.findall(r"[A-Za-z0-9]{8,}", value)))


def looks_random(text: str) -> bool:
    """Whether it is a secret under any name. Most services' tokens are random letters of both cases, unlike hashes."""
    text = text[:JUDGED_CHARACTERS]
    letters = "".join(re.findall(r"[A-Za-z0-9+/]{10,}", text))
    if len(letters) < 20 or _CLASS_NAME.search(text):
        return False
    upper, lower = sum(map(str.isupper, letters)), sum(map(str.islower, letters))
    in_words = sum(map(len, re.findall(r"[A-Z]?[a-z]{4,}", letters)))
    pieces = len(_WORD.findall(letters))
    return min(upper, lower) >= 0.15 * len(letters) and in_words < 0.5 * len(letters) and len(letters) < 3.2 * pieces


def _looks_generated(word: str) -> bool:
    """Unlike `resnet50`, `imagenet2012` or `hiddenStates`."""
    pieces, digits = _WORD.findall(word), sum(map(str.isdigit, word))
    if word.isdigit():
        return digits >= 16
    if re.fullmatch(r"[a-z]+20\d\d", word):
        return False
    numbers = sum(map(str.isdigit, pieces))
    return (digits >= 3 and len(word) >= 10) or numbers > 1 or len(word) < 2.5 * len(pieces) or len(pieces[0]) >= 16


def _unglued(word: str) -> tuple[str, ...]:
    glued = _GLUED.fullmatch(word)
    return glued.groups() if glued and (glued[2] != "pass" or glued[1] in _OF_A_SERVICE) else (word,)  # not bypass
