"""Taking, holding and releasing locks in a user's workflow."""
