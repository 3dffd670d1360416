"""Defines `asrun.Config`."""

from typing import Any

import pydantic

from asrun.recorder.configs import carried, pairing_from


class Config(pydantic.BaseModel):
    """Holds a config whose fields carry their pairs: `lr: Annotated[float, checks.close(where="step")]`.

    A field with neither a check nor a waiver is refused when the class is defined, unless it is a `Config`
    itself. Unknown keys are refused when it is built.
    """

    model_config = pydantic.ConfigDict(extra="forbid")

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        bare = []
        for name, info in cls.model_fields.items():
            pairing_from(items := carried(info))
            if not items and not (isinstance(info.annotation, type) and issubclass(info.annotation, Config)):
                bare.append(name)
        if bare:
            raise TypeError(
                f"{cls.__name__} has fields with neither a pair nor a waiver: {', '.join(bare)}. "
                "Annotate each with a check, or with asrun.waive(reason)."
            )
