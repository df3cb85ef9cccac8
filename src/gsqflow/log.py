"""The one logger. Within a job, all that it gets goes to the log, and warnings to the user too."""

import logging

logger = logging.getLogger("gsqflow")
