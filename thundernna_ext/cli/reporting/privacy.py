"""`--no-examples`: removes the names of the user's files from a report.

It works on the text, since `diff` repeats the notes that any earlier release stored.
"""

import re
from typing import Any

from ..inputs.discovery import is_image_name

_REPLACEMENTS = {
    r"(, and so left out: \d+) \(.*\)\.$": r"\1.",
    r"Images with no row in .*(?=, and so left out)": "Images with no row in the label table",
    r"Rows of .* with no image": "Rows of the label table with no image",
    r"The directory .* is not used": "A directory is not used",
}
_CHECKPOINT_NAME_PATTERN = re.compile(r"(?<=weights from ).*?(?=; the model resizes|\Z)", re.DOTALL)
_WITHHELD_NOTE = "A warning that names files is left out here; results.json has it."


def redact_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Redact the notes and the checkpoint's name, also in the two runs of a `diff`."""
    changes: dict[str, Any] = {
        key: redact_summary(summary[key]) for key in ("before", "after") if key in summary
    }
    if "notes" in summary:
        changes["notes"] = list(map(redact_note, summary["notes"]))
    if text := summary.get("preprocessing"):
        changes["preprocessing"] = _CHECKPOINT_NAME_PATTERN.sub("a checkpoint", text)
    return summary | changes


def redact_note(note: str) -> str:
    for pattern, replacement in _REPLACEMENTS.items():
        note = re.sub(pattern, replacement, note, flags=re.DOTALL)
    words = (word.rstrip(".") for word in re.split(r"""[\s,;:()'"]+""", note))
    return _WITHHELD_NOTE if any(map(is_image_name, words)) else note
