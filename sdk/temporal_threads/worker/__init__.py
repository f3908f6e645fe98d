"""The plugin, and the interceptors through which it installs every feature in a worker."""
