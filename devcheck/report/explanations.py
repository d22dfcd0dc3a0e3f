"""The explanation of each code. findings.md is also the manual's page on findings."""

from importlib.resources import files


def explanations() -> dict[str, str]:
    sections = files("devcheck.report").joinpath("findings.md").read_text("utf-8").split("\n## ")[1:]
    return {section.partition("\n")[0]: f"## {section}" for section in sections}
