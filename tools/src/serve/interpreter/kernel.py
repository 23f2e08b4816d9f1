"""Starts ipykernel with the result formats that E2B's SDKs know. The argument is the connection file."""

import sys

# A file in the working directory must not take the place of a module that the kernel needs.
sys.path = [path for path in sys.path if path]

import json
import os
import site
from typing import Any, Callable

from ipykernel.kernelapp import IPKernelApp
from IPython.core.formatters import BaseFormatter
from traitlets.config import Config


def as_json(value: object) -> object:
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=lambda it: it.tolist()))
    except (AttributeError, RecursionError, TypeError, ValueError):
        return None


def as_columns(frame: Any) -> object:
    return {str(name): json.loads(column.to_json(orient="values", date_format="iso", double_precision=15, default_handler=str))
            for name, column in frame.items()}


def as_chart(figure: Any) -> object:
    try:
        from e2b_charts import chart_figure_to_dict

        return chart_figure_to_dict(figure)
    except Exception:
        # The package is optional, and does not know every kind of plot.
        return None


def add_formatter(shell: Any, media_type: str, module: str, name: str, convert: Callable[[Any], object]) -> None:
    class Formatter(BaseFormatter):
        format_type = media_type
        print_method = f"_repr_{media_type.replace('/', '_')}_"
        _return_type = (dict, str)

        def __call__(self, value: object) -> object:
            # The module is not imported for this: a value of its type can exist only once it has been.
            is_instance = isinstance(value, getattr(sys.modules.get(module), name, ()))
            return convert(value) if is_instance else super().__call__(value)

    shell.display_formatter.formatters[media_type] = Formatter(parent=shell.display_formatter)


old_variables: "dict[str, str | None]" = {}


def set_variables(variables: "dict[str, str]") -> None:
    old_variables.update({name: os.environ.get(name) for name in variables})
    os.environ.update(variables)


def restore_variables() -> None:
    while old_variables:
        name, value = old_variables.popitem()
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


config = Config()
config.InteractiveShell.colors = "nocolor"
config.HistoryManager.enabled = False
config.PlainTextFormatter.max_seq_length = 0
app = IPKernelApp.instance(config=config)
app.initialize(["-f", sys.argv.pop()])
app.shell.set_variables, app.shell.restore_variables = set_variables, restore_variables
add_formatter(app.shell, "e2b/data", "pandas", "DataFrame", as_columns)
add_formatter(app.shell, "e2b/chart", "matplotlib.figure", "Figure", as_chart)
for kind in dict, list:
    app.shell.display_formatter.formatters["application/json"].for_type(kind, as_json)
# Python leaves it out if it did not exist, and a cell's `pip install` may make it.
if site.ENABLE_USER_SITE and site.getusersitepackages() not in sys.path:
    sys.path.append(site.getusersitepackages())
app.start()
