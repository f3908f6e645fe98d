"""The classes through which users take locks."""
