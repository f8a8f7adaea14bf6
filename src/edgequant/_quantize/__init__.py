"""The Plan, calibration, the PT2E quantizer and the Q/DQ graph."""

import logging

# Importing torchao makes torch log deprecation notices that are torchao's business and not our users'.
_logger = logging.getLogger("torch.utils._pytree")
_was_disabled, _logger.disabled = _logger.disabled, True
try:
    import torchao
finally:
    _logger.disabled = _was_disabled
