def pytest_ignore_collect(config):
    """These tests describe the server of ``make test-production``, and hold for no other."""
    return None if config.pluginmanager.has_plugin("tests.production.plugin") else True
