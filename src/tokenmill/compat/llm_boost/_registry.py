"""The registry of back ends, by type and name."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

_BUILT_IN = "BuildIn"
Class = TypeVar("Class", bound=type)


class LlmBoostRegister:
    _registry: ClassVar[dict[str, dict[str, type]]] = {}

    @classmethod
    def register(cls, boost_type: str = _BUILT_IN, alias: str | None = None) -> Callable[[Class], Class]:
        """Returns a decorator that registers a class as `alias` or under its own name, replacing any earlier one."""
        if not isinstance(boost_type, str):
            raise TypeError(f"boost_type must be a string, not {boost_type!r}; as a decorator, write register()")

        def add(backend: Class) -> Class:
            cls._registry.setdefault(boost_type, {})[backend.__name__ if alias is None else alias] = backend
            return backend

        return add

    @classmethod
    def is_exist(cls, boost_type: str, model_name: str | None = None) -> bool:
        return boost_type in cls._registry and (model_name is None or model_name in cls._registry[boost_type])

    @classmethod
    def get_cls(cls, boost_type: str, model_name: str) -> type:
        if boost_type not in cls._registry:
            raise ValueError(f"unknown boost_type {boost_type!r}; known are {', '.join(cls._registry)}")
        backends = cls._registry[boost_type]
        if model_name not in backends:
            raise ValueError(f"{boost_type} has no model {model_name!r}; it has {', '.join(backends)}")
        return backends[model_name]

    @classmethod
    def get_instance(cls, boost_type: str = _BUILT_IN, model_name: str | type | None = None, **kwargs: Any) -> Any:
        """Constructs the class of that name, or `model_name` itself if it is a class."""
        if model_name is None:
            raise ValueError("model_name must be a registered name or a class")
        return (model_name if isinstance(model_name, type) else cls.get_cls(boost_type, model_name))(**kwargs)
