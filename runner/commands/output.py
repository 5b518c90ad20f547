"""What a command hands back."""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from runner.training.ending import Result


class Output(NamedTuple):
    """`value` is printed under --json, and otherwise `text`."""

    value: Any
    text: str = ""
    exit_status: int = 0

    @classmethod
    def of_training(cls, result: "Result") -> "Output":
        """It has no text, since training speaks as it goes."""
        value = result.verdict.as_json() if result.verdict else {"verdict": "start", "differences": []}
        value["base_dir"] = str(result.run)
        if result.message:
            value["message"] = result.message
        if result.checkpoint:
            value |= {"step": result.checkpoint.record.step, "digest": result.checkpoint.manifest.digest}
        return cls(value, exit_status=result.exit_status)
