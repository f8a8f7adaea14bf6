"""Arguments that ExecuTorch's callers pass by another name than ours."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def also_called(theirs: str, ours: str) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        @wraps(function)
        def renaming(*args: Any, **kwargs: Any) -> Any:
            renamed = {ours: kwargs.pop(theirs)} if theirs in kwargs else {}
            return function(*args, **kwargs, **renamed)

        return cast(Function, renaming)

    return decorate
