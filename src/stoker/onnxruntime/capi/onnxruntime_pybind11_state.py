"""Under the launcher this file is imported a second time, as onnxruntime's own, so it defines nothing."""

from stoker.onnxruntime.errors import *  # noqa: F403
