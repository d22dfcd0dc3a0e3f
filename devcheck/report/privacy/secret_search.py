"""Where secrets stand in text, on a command line and in the environment.

Every pattern starts at the start of a word, or looks a bounded way ahead, so that a search takes linear time.
"""

import re
from collections.abc import Iterator, Mapping

from .secrets import JUDGED_CHARACTERS, Named, can_be_secret, looks_random, named

Span = tuple[int, int]

SHORTEST_SECRET = 6  # a shorter one would match ordinary text, so it is taken out only where it is named

_QUOTE = r"""\\{0,3}["'`]"""  # escaped where JSON is inside a string
_NEXT_WORD = rf"(?:{_QUOTE}, ?| {{1,9}}|=)(?:{_QUOTE})?"  # in a shell's line, or in a list of arguments
_NAME = re.compile(r"(?:(?<![\w.\\-])|(?<=\\[nt])|(?<=\\)(?![nt]))[\w.-]{2,100}(?![\w.-])", re.ASCII)
_LINK = re.compile(
    rf"""(?:{_QUOTE})?\]?(?:
        (?P<assigns>(?::\ ?(?:str|Optional\[str\]|str\ \|\ None))?[ \t]{{0,40}}(?:=>|:=|==?|:(?!:))
            | >(?=[^<\n]{{1,200}}</) | \n\ {{0,40}}value:)  # also XML, and a container's variables in YAML
        | (?P<default>\)\ or|,(?:\ ?type=str,)?\ ?default=)
        | (?P<listed>,)
        | [ \t](?:is|was|to)\b:? | [ \t]
    )[ \t]{{0,40}}(?:\\\n[ \t]{{0,40}})?(?:(?:SecretStr\(|\[)?[bfru]?(?P<quote>{_QUOTE}))?
    (?P<scheme>(?i:Bearer|Basic|Token|ApiKey|Api-Key|Key|Bot|Digest|Negotiate|OAuth)\ )?""",
    re.VERBOSE,
)
_BARE_VALUE = re.compile(r"""(?:(?![&;,][\w.-]{1,40}=|[,;)\]}]+(?:[\s"']|$)|\\[n"']|</)[^\s"'`])*""")
_CODE = re.compile(r"[A-Za-z_][\w.]*[(\[]|[(\[{]|(?:self|args|cfg|config|opts?|os|settings|hparams)\.[\w.]+$|-|lambda$")
_PROSE = re.compile(r"(?i)(?:[a-z]+(?:ed|ing|ion)|not?|an?|the|is|you|please|invalid|must|cannot|unable|field) [a-z]")

# Places that hold a secret though nothing names it. The group is the value.
_PLACES = [
    (re.compile(pattern), name)
    for pattern, name in [
        (r"""://((?:[^\s/:@"']{0,100}:(?!\d{1,5}[/,])(?:(?!://)[^\s"']){1,200}|[^\s/"']{1,300}))@""", Named.YES),
        (r"(?m)://([\w.-]{1,100}:[A-Za-z][^\s/@\"']{0,200})(?:…|$)", Named.YES),  # cut off before its `@`
        (
            r"""(?:://hooks\.[\w.-]{1,100}|/services(?=/T\w{1,20}/B)|/(?:webhook\w{0,3}|hook|with/key))/([^\s"'<>)]+)""",
            Named.MAYBE,
        ),
        (r"/bot(\d{1,20}:[\w-]+)", Named.YES),
        (r"\b(?:[Bb]earer|Basic) ([\w+/=.~-]{8,})", Named.MAYBE),
        (r"""(?i)\bcookie: ([\w.-]{1,100}=[^\n"']+)""", Named.YES),
        (
            rf"""(?<![\w-])(?:-[sSLfkv]{{0,4}}u|-U|--user|--proxy-user)(?:{_NEXT_WORD})?(?![\d$])[\w.@-]{{0,100}}:(?!//)([^\s"']+)""",
            Named.YES,
        ),
        (
            rf"""\b(?:login|sshpass|mysql\w{{0,5}})\b[^\n]{{0,100}}?[ "']-p(?:{_NEXT_WORD})?([^\s"'-][^\s"']*)""",
            Named.YES,
        ),
        (rf"""\bredis-cli\b[^\n]{{0,100}}?[ "']-a{_NEXT_WORD}([^\s"']+)""", Named.YES),
        (rf"""\blogin(?:{_NEXT_WORD}--relogin)?{_NEXT_WORD}([\w-]{{12,}})(?![\w.-])""", Named.MAYBE),
        (r"""\blogin\((?:(?:key|token) ?= ?|[^,()\n]{1,100}, ?)?["']([^"'\n]+)""", Named.YES),
        (r"""(?:\bauth["']? ?[=:] ?|Auth)\([^,()\n]{1,100}, ?["']([^"'\n]+)""", Named.YES),
        # A sentence about a key, and then a long one. Without the sentence it would pass for a commit.
        (
            r"(?i)\b(?:(?:api|access)[ _-]?key|token|secret|password|credentials?)\b"
            r"""(?:(?!commit|revision|sha|hash|md5|request|uuid|\bid\b)[^\n]){0,60}?[ "'`(]([a-z0-9]{32,})""",
            Named.MAYBE,
        ),
    ]
]
# Formats that need not look random: in one case only, cut short, or of several parts.
_FORMATS = re.compile(
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,9}-----[\s\S]*?(?:-----END [A-Z ]{0,50}-----|\Z)"
    r"|(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{20}|gh[pousr]_\w{20}|github_pat_\w{9}|glpat-|sk-[\w-]{16}|xox[a-z]-|xapp-\d"
    r"|AIza[\w-]{20}|A[KS]IA[0-9A-Z]{16}|wandb_v1_|[sr]k_(?:live|test)_|nvapi-|pypi-AgE"
    r"|(?:dapi|dop_v1_|shpat_|pplx-|key-|lsv2_[a-z]{2}_|local-)[0-9a-f]{32})[\w-]*"
    r"|(?<![A-Za-z0-9])(?:eyJ[\w-]{16}|ya29\.[\w-]{16})[\w=-]*(?:\.[\w-]+)*"
)
_LONG_WORD = re.compile(r"(?<![\w+/-])[\w+/-]{20,}={0,2}", re.ASCII)


def in_text(text: str) -> list[Span]:
    """They may overlap."""
    spans = [match.span() for match in _FORMATS.finditer(text)]
    for pattern, name in _PLACES:
        spans += [match.span(1) for match in pattern.finditer(text) if can_be_secret(match[1], name)]
    return [*spans, *_named_values(text), *_random_words(text)]


def in_command(command: list[str]) -> list[Span]:
    """In the words joined by spaces. An option's value is a whole word, whatever it holds."""
    spans, start = in_text(" ".join(command)), 0
    for before, word in zip(["", *command], command, strict=False):
        name, _, value = word.partition("=")
        if re.fullmatch(r"[\w.+-]{1,100}", name) and can_be_secret(value, named(name)):
            spans.append((start + len(name) + 1, start + len(word)))
        if re.fullmatch(r"-[\w.-]{1,100}", before) and not word.startswith("--") and can_be_secret(word, named(before)):
            spans.append((start, start + len(word)))
        start += len(word) + 1
    return spans


def secrets_in(environment: Mapping[str, str], command: list[str]) -> list[str]:
    """Values to take out wherever they turn up again, as in a log or an exception."""
    line = " ".join(command)
    found = [line[start:end] for start, end in in_command(command)]
    for name, value in environment.items():
        found += [value] * can_be_secret(value, named(name)) + [value[start:end] for start, end in in_text(value)]
    found += [value.partition(":")[2] for value in found if "://" not in value]  # the second half of user:password
    return [value for value in found if len(value) >= SHORTEST_SECRET]


def _named_values(text: str) -> Iterator[Span]:
    end = 0
    for name in _NAME.finditer(text):
        if name.start() < end or not (kind := named(name[0])) or not (link := _LINK.match(text, name.end())):
            continue
        if not _gives_value(name, link):
            kind = Named.MAYBE if kind is Named.YES else Named.NEARBY
        start = link.end()
        pattern = re.compile(rf"(?:(?!{re.escape(link['quote'])})\\?[^\n])*") if link["quote"] else _BARE_VALUE
        value = text[start : _end(pattern, text, start, start + JUDGED_CHARACTERS)]
        if link["quote"]:
            ordinary = value.startswith(("--", " ", ", ", ")"))  # the next option, or the quote was a closing one
        else:
            ordinary = bool(link["listed"]) or _is_code_or_prose(name[0], link[0], value, text[start : start + 100])
        if not ordinary and can_be_secret(value, kind):
            end = _end(pattern, text, start, len(text))
            yield start, end


def _gives_value(name: re.Match[str], link: re.Match[str]) -> bool:
    """In a sentence, a list or a comparison of variables, the word after a name may be anything."""
    if link["assigns"]:
        return bool(link["quote"]) or not link["assigns"].endswith("==")
    if link["default"] or name[0].startswith("--"):
        return True
    if link["listed"]:
        return name[0].isupper()
    return link["quote"] in ("'", '"') or name.string.endswith(("env ", "ENV "), 0, name.start())


def _end(pattern: re.Pattern[str], text: str, start: int, limit: int) -> int:
    match = pattern.match(text, start, limit)
    return match.end() if match else start


def _is_code_or_prose(name: str, link: str, value: str, rest: str) -> bool:
    """For a value without quotes, such as that of `password=args.password` or `credentials: not found`."""
    if _CODE.match(value) or (link.endswith(" ") and _PROSE.match(rest)) or link == "= ":
        return True
    in_source = " =" in link or rest[len(value) :].startswith((",", ")", "}"))
    return in_source and bool(re.fullmatch(r"[A-Za-z_.]+", value)) and bool(named(value)) and _alike(name, value)


def _alike(name: str, variable: str) -> bool:
    """As in `token=hf_token`, and not in `password=supersecret`."""
    return name[-3:].lower() == variable[-3:].lower() or "_" in variable or "." in variable


def _random_words(text: str) -> Iterator[Span]:
    for word in _LONG_WORD.finditer(text):
        if word[0].startswith("_Z"):  # a C++ symbol
            continue
        is_path = re.search(r"(?:^|/)[a-z_-]{3,}/", word[0])  # base64 has slashes too, but no words between them
        for part in re.finditer(r"[^/]{20,}" if is_path else r".+", word[0]):
            if looks_random(part[0]):
                yield word.start() + part.start(), word.start() + part.end()
