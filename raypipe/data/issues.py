"""The errors and warnings that dataset validation reports."""

from collections.abc import Mapping, Sequence

from raypipe.errors import InputError
from raypipe.utils.formatting import format_item_list


class DatasetIssue(InputError):
    """A result of dataset validation. An error prevents training; a warning is only reported."""

    def __init__(
        self,
        kind: str,
        title: str,
        files: Mapping[str, str] | Sequence[str] = (),
        hint: str = "",
        level: str = "error",
    ) -> None:
        """Create an issue and format its message.

        Args:
            kind: A stable identifier, which `check --json` reports.
            title: The first line of the message.
            files: The affected files, or a mapping from each to its line in the message.
            hint: The last line of the message: the fix or the consequence.
            level: "error" or "warning".
        """
        file_lines = list(files.values() if isinstance(files, Mapping) else files)
        message = format_item_list(title, file_lines, hint) if file_lines else f"{title}. {hint}".rstrip()
        super().__init__(message)
        self.kind = kind
        self.files = list(files)
        self.level = level

    def to_dict(self) -> dict[str, object]:
        return {"level": self.level, "kind": self.kind, "files": self.files, "message": str(self)}
