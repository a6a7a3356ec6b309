"""Lets commands share a group of options without each listing them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

_Command = TypeVar("_Command", bound=Callable[..., None])


def grouped(**groups: Callable[..., object]) -> Callable[[_Command], Callable[..., None]]:
    """Replaces each named parameter of a command by the parameters of a function, and passes its result."""

    def decorate(command: _Command) -> Callable[..., None]:
        members = {name: inspect.signature(group).parameters for name, group in groups.items()}

        @functools.wraps(command)
        def flat(**given: Any) -> None:
            for name, group in groups.items():
                given[name] = group(**{member: given.pop(member) for member in members[name]})
            command(**given)

        parameters = [
            member.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for name, parameter in inspect.signature(command).parameters.items()
            for member in (members[name].values() if name in members else [parameter])
        ]
        flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return flat

    return decorate
