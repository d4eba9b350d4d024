"""The base of every pydantic model that a user fills in: the spec's sections, and requests."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import ErrorDetails

from twotower_core.errors import suggestion

_LONGEST_KEY_SHOWN = 256


class StrictModel(BaseModel):
    """An immutable model that refuses unknown keys, so that a typo never means the default."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        """Stop at the first unknown key: pydantic would describe each of a million."""
        fields = cls.model_fields
        for key in data if isinstance(data, dict) else ():
            if key not in fields or fields[key].alias:
                known = [field.alias or name for name, field in fields.items()]
                if key not in known:
                    name = str(key)[:_LONGEST_KEY_SHOWN]
                    hint = suggestion(name, known) or f" The keys here are {', '.join(known)}."
                    raise ValueError(f"unknown key `{name}`.{hint}")
        return data


def sentence(problem: ErrorDetails) -> str:
    """One of pydantic's complaints, without its prefix and with a full stop."""
    message = problem["msg"].removeprefix("Value error, ")
    return message if message.endswith((".", "?")) else f"{message}."
