"""Things that are used before they are ready. A run may well survive them by luck."""
