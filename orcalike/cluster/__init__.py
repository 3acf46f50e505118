"""Starting and stopping Ray and Spark, and getting code and data to them."""

import logging
import warnings

# In a notebook, importing Ray asks for ipywidgets twice, and nothing here needs them.
logging.getLogger("ray.widgets").setLevel(logging.WARNING)
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "IProgress not found")
    import tqdm.auto  # noqa: F401
