class DevcheckError(Exception):
    """The call is wrong or devcheck cannot do its job. The message names the cause and the remedy, on one line."""
