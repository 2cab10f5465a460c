"""Makes `import ray` mean Shoal in every Python of the image, whatever its variables are.

This folder has no package metadata, so pip still installs Ray's libraries when it is asked to.
"""

import importlib
import os
import sys

sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
del sys.modules["ray"]
importlib.import_module("shoal.compat").install()
importlib.import_module("ray")
